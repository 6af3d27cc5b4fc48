"""Hub ids, through the real client and a small server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from tests.architectures import LLAMA
from tests.support import digest, run_python

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, rest = self.path.partition("/owner/model/resolve/")
        revision, _, name = rest.partition("/")
        commit = COMMITS.get(revision, revision)
        file = Path("hub", commit, name)
        body = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound" if rest else "RepoNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


CLIENT = """
import quantkeep as qk
from quantkeep.cli.main import main
from tests.architectures import LLAMA, transformers
from tests.support import digest

assert main(["verify", "owner/model", "--revision", "v1"]) == 0
assert main(["verify", "owner/absent"]) == 1
assert qk.load_extra("owner/model", revision="v1") == {"revision": "v1"}
qk.enable_huggingface_checkpointing()
print(digest(LLAMA.run(qk.load("owner/model"))))
again = transformers.LlamaForCausalLM.from_pretrained("owner/model", revision="v1")
print(digest(LLAMA.run(again)))
"""


def test_a_hub_id_with_a_revision(tmp_path):
    expected = []
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        model = LLAMA.build(seed)
        quantize_(model, Int8WeightOnlyConfig())
        qk.save(model, f"hub/{commit}", max_shard_size="200KB", extra={"revision": revision})
        expected.append(digest(LLAMA.run(model)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            settings = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
            output = run_python("-c", CLIENT, HF_ENDPOINT=endpoint, **settings)
        finally:
            server.shutdown()
    assert output.splitlines()[1:] == expected
