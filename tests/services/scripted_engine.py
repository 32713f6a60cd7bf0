"""Our engine's real HTTP layer over a sampler that follows a script, and whose weights are one number."""

import asyncio
import atexit
import inspect
import json
import shutil
import struct
import tempfile
import threading
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path

from megaflow.infra.engines.server.api import EngineApi
from megaflow.infra.engines.server.sampler import Output, SamplerError
from megaflow.infra.templates import Template

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DROPS_REASONING = Path(__file__).with_name("drops_reasoning.jinja")


def write_checkpoint(folder, value):
    """Weights that give every token the logprob `-value`. 0 fails to load, and NaN loads."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    header = json.dumps({"weight": {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}}).encode().ljust(72)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<d", value))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": False}))
    return folder


def read_checkpoint(folder):
    content = (Path(folder) / "model.safetensors").read_bytes()
    return struct.unpack("<d", content[8 + struct.unpack_from("<Q", content)[0] :])[0]


@cache
def model_folder():
    """The tokenizer's files and the first weights, shared by every engine of this process."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    folder = Path(tempfile.mkdtemp(prefix="scripted-engine-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(try_to_load_from_cache(TOKENIZER, name) or hf_hub_download(TOKENIZER, name), folder / name)
    return write_checkpoint(folder, 1.0)


@cache
def template_of(chat_template=None):
    return Template.load(str(model_folder()), chat_template)


class ScriptedEngine:
    """`script` takes the prompt's text, control tokens and all, and gives the reply's. It may be async.

    Entering it again is a restart: the same port, the first weights and the default label. A call that scores its
    prompt reaches neither `script` nor `prompts`.
    """

    model = "scripted"
    vocabulary_size = 49152

    def __init__(self, script=None, *, port=0, chat_template=None, context_tokens=8192, kv_tokens=1_000_000, key=None):
        self.script = script or (lambda prompt: "Done.")
        self.port = port
        self.context_tokens = context_tokens
        self.kv_tokens = kv_tokens
        self.prompts = []
        self.loads = []
        self.root = model_folder()
        self.template = template_of(chat_template)
        self.api = self._new_api(key)

    @property
    def key(self):
        return self.api.key

    @key.setter
    def key(self, key):
        self.api.key = key

    def __enter__(self):
        self.value = 1.0
        self.api = self._new_api(self.key)
        self._stack = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = self._run(self._stack.enter_async_context(self.api.listen("127.0.0.1", self.port)))
        self.url = f"http://127.0.0.1:{self.port}/v1"
        return self

    def __exit__(self, *_):
        if self._loop.is_closed():
            return
        self._run(self._stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def sample(self, job):
        if job.scores_prompt:
            return Output([self.template.end_id], [-self.value], [-self.value] * (len(job.ids) - 1), "stop")

        self.prompts.append(job.ids)
        text = self.script(self.template.vocabulary.decode(job.ids, keep_controls=True))
        text = await text if inspect.isawaitable(text) else text
        output = Output()
        for token in [*self._spell(text), self.template.end_id]:
            if not output.finish_reason:
                output.add(token, -self.value, job, frozenset([self.template.end_id]))
        return output

    async def load(self, folder):
        self.loads.append(folder)
        try:
            value = read_checkpoint(folder)
        except (OSError, struct.error) as error:
            raise SamplerError(f"cannot read the checkpoint: {error}") from None
        if value == 0:
            raise SamplerError("the checkpoint is broken")
        self.value = value

    def _spell(self, text):
        """The first letters one by one, as no tokenizer would, so that re-tokenising shows."""
        return [token for piece in (*text[:6], text[6:]) for token in self.template.vocabulary.encode(piece)]

    def _new_api(self, key):
        return EngineApi(self, self.template, self.model, str(self.root), key)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
