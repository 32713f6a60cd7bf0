# Records a repository's files byte for byte, in a git store of our own outside it, and makes and applies patches there.
#
# Lists are files in the store, of paths that begin with ./ and end with NUL.

set -eo pipefail
export LC_ALL=C
unset CDPATH "${!GIT_@}"

places=({/var/lib,/var/tmp,/tmp}/.starting-tree)

make_store() {
    type git >/dev/null
    for store in "${places[@]}"; do
        if { rm -rf "$store" && mkdir -p "$store/rules"; } 2>/dev/null; then break; fi
    done
    ours init -q --template=
    mkdir "$store/info"
    echo '* -text -filter -ident -working-tree-encoding !eol !diff' >"$store/info/attributes"
}

find_store() { for store in "${places[@]}"; do [[ ! -O $store ]] || break; done; }

# Git, deaf to every setting, hook and attribute that is not the store's.
ours() {
    HOME=$store XDG_CONFIG_HOME=$store GIT_CONFIG_NOSYSTEM=1 GIT_DIR=$store GIT_WORK_TREE=$PWD \
        git -c core.looseCompression=0 -c core.fileMode=true -c core.protectNTFS=false "$@"
}

files() { find . -name .git -prune -o \( -type f -o -type l \) -print0 2>/dev/null || true; }
tracked() { git --git-dir=.git -c core.fsmonitor= ls-files -z 2>/dev/null | xargs -0r printf './%s\0' || true; }
named() { (($# == 0)) || printf './%s\0' "$@"; }
without() { sort -z - "$store/$1" "$store/$1" | uniq -zu; }
among() { sort -zu | sort -z - "$store/$1" | uniq -zd; }

# LIST, less what the ignore files below the current folder leave out
unignored() {
    ours check-ignore --no-index -z --stdin <"$store/$1" >"$store/ignored" || (($? == 1))
    without ignored <"$store/$1"
}

# FILE..., which count even if they are ignored
record() {
    files >"$store/present"
    { grep -z '/\.gitignore$' "$store/present" || true; } | xargs -0r cp -P --parents -t "$store/rules"
    cat .git/info/exclude >"$store/info/exclude" 2>/dev/null || true
    { unignored present; tracked; named "$@"; } | among present >"$store/recorded"
    # Most of them are in HEAD, and one pack is much quicker to write than a file for each.
    { echo 'HEAD^{tree}' | git --git-dir=.git pack-objects -q --revs --window=0 --stdout | ours index-pack --stdin; } \
        >/dev/null 2>&1 || true
    ours update-index --add -z --stdin <"$store/recorded"
    ours write-tree >"$store/tree"
}

# PATCH, whose files count even if they are ignored
record_patched() {
    { ours apply --numstat -z "$1" 2>/dev/null || true; } | sed -z 's|^[^\t]*\t[^\t]*\t|./|' | among present |
        ours update-index --add -z --stdin
    ours write-tree >"$store/tree"
}

# FILE..., as for `record`. A new file is left out only if it was ignored at the start, still is, and was not added.
take() {
    files >"$store/now"
    without present <"$store/now" >"$store/new"
    without now <"$store/recorded" | ours update-index --force-remove -z --stdin
    among now <"$store/recorded" | ours update-index -z --stdin
    { (cd "$store/rules" && unignored new); unignored new; tracked; named "$@"; } | among new |
        ours update-index --add --replace -z --stdin
    changes -p --binary -M
}

changes() { ours diff-index --cached "$@" "$(<"$store/tree")"; }

end_line() { [[ -z $(tail -c 1 "$1") ]] || echo >>"$1"; }

apply_exactly() { ours apply --whitespace=nowarn "$@"; }

# Puts back in the index the entries that it reads, and makes the index's other changes to the files.
apply_rest() {
    ours update-index -z --index-info
    changes -p --binary >"$store/allowed"
    [[ ! -s $store/allowed ]] || apply_exactly "$store/allowed"
}

# OPTION... PATCH. As `patch --fuzz` does, it goes without more and more of each hunk's context.
apply_loosely() {
    apply_exactly "$@" 2>/dev/null || apply_exactly -C1 --ignore-whitespace "$@" 2>/dev/null ||
        apply_exactly -C0 --unidiff-zero --ignore-whitespace "$@"
}

# PATCH. After the exact way come the three that SWE-bench's harness tries, each on what the one before has left.
apply_somehow() {
    if type patch >/dev/null 2>&1; then
        apply_exactly "$1" 2>/dev/null || git apply "$1" || git apply --reject "$1" || patch --batch --fuzz=5 -p1 -i "$1"
    else
        apply_loosely "$1"
    fi
}
