// Fetches the page again and changes only what differs, so that focus, scroll, selection and open details stay.

const REST_MS = 2000;
const main = document.getElementById("main");
const toggle = document.getElementById("live");
const unreachable = document.getElementById("unreachable");

const isOn = () => toggle.getAttribute("aria-pressed") === "true";
const kindOf = (node) => `${node.nodeName}#${node.nodeName === "OPTION" ? node.value : node.id}`;

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (!isSelected(old)) old.nodeValue = fresh.nodeValue;
  } else if (!old.matches("select:focus")) {
    patchAttributes(old, fresh);
    patchChildren(old, fresh);
  }
}

function patchAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

// Children pair up by tag and id, in order. A node that moves loses its focus and its scroll, so others move past it.
function patchChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, kindOf);
  const wanted = [...fresh.childNodes].map((child) => {
    const twin = spare.get(kindOf(child))?.shift();
    if (twin) patch(twin, child);
    return twin ?? child;
  });
  for (const node of [...spare.values()].flat()) node.remove();

  let next = old.firstChild;
  for (const node of wanted) {
    const isNext = node === next || (next?.nodeType === Node.TEXT_NODE && node === next.nextElementSibling);
    const isInUse = node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
    if (isNext || isInUse) next = node.nextSibling;
    else old.insertBefore(node, next);
  }
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  if (response.status === 401 || response.redirected) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!isOn()) return;
  patch(main, page.getElementById("main"));
  document.title = page.title;
}

toggle.addEventListener("click", () => toggle.setAttribute("aria-pressed", !isOn()));

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  document.getElementById("search").focus();
});

// A page that is slow to make is asked for less often.
let took = 0;
while (!(toggle.hidden = main.dataset.live === "no")) {
  await new Promise((resolve) => setTimeout(resolve, Math.min(REST_MS + 4 * took, 10000)));
  if (document.hidden || !isOn()) continue;
  const began = performance.now();
  unreachable.hidden = await refresh().then(() => true, () => false);
  took = performance.now() - began;
}
