"""A save under ordinary conditions that are not ideal."""

import errno
import fcntl
import itertools
import json
import os
import threading
from pathlib import Path

import diffusers
import pytest
import safetensors
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import variant_compatible_siblings
from torch import nn

import quantkeep as qk
from tests.support import files_of, header_size, run_python
from tests.support.crashes import in_child, interrupt, kill, stop_at


@pytest.mark.parametrize("path", ["run", "memory://training/run"])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_save_while_another_thread_trains_leaves_a_checkpoint(path, through_data):
    model, stop = nn.Linear(1024, 1024), threading.Event()
    nn.init.zeros_(model.weight)
    qk.save(model, path, durable=False)

    @torch.no_grad()
    def train():
        while not stop.is_set():
            (model.weight.data if through_data else model.weight).add_(1)

    (thread := threading.Thread(target=train)).start()
    try:
        for _ in range(20):
            try:
                qk.save(model, path, durable=False)
            except qk.UnsupportedError as error:
                assert "changed while it was being saved" in str(error)  # noqa: PT017
            assert qk.load_state_dict(path)["weight"].shape == (1024, 1024)
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("dequantize", [False, True])
def test_weights_of_two_steps_never_replace_a_checkpoint(dequantize):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    qk.save(model, "run")
    before, optimizer = files_of("run"), torch.optim.SGD(model.parameters())
    model(torch.ones(4)).sum().backward()
    with pytest.raises(qk.UnsupportedError, match=r"'0\.weight' changed while"):
        qk.save(model, "run", dequantize=dequantize, progress=lambda *_: optimizer.step())
    assert files_of("run") == before


def gpt2(number):
    torch.manual_seed(number)
    sizes = {"n_layer": 1, "n_embd": 64, "vocab_size": 64, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, n_head=2 * number, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config).eval()


def unet(number):
    torch.manual_seed(number)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DModel(
        block_out_channels=(32,), layers_per_block=1, center_input_sample=number == 2, **blocks
    ).eval()


def output(model):
    if isinstance(model, diffusers.UNet2DModel):
        return model(torch.ones(1, 3, 4, 4), 1).sample
    return model(torch.arange(8)[None]).logits


@pytest.mark.parametrize(
    ("build", "old", "new", "how"),
    [
        (gpt2, "5GB", "5GB", kill),
        (gpt2, "5GB", "5GB", interrupt),
        (gpt2, "150KB", "150KB", kill),
        (unet, "5GB", "400KB", kill),
        (unet, "400KB", "5GB", kill),
    ],
)
def test_after_a_kill_at_any_step_plain_loaders_get_a_saved_model_or_an_error(build, old, new, how):
    models = [build(1), build(2)]
    expected, seen = list(map(output, models)), set()

    def which(model):
        (number,) = [n for n in (0, 1) if torch.allclose(output(model), expected[n], atol=1e-5)]
        return number

    for step in itertools.count():
        folder = Path(str(step))
        qk.save(models[0], folder, max_shard_size=old, durable=False)

        def save(step=step, folder=folder):
            stop_at(step, how)
            qk.save(models[1], folder, max_shard_size=new, durable=False)

        code = in_child(save)
        ours = which(qk.load(folder))
        try:
            plain = type(models[0]).from_pretrained(folder)
        except OSError:
            assert how is kill
            with pytest.raises(qk.CorruptCheckpointError, match=r"config\.json is the marker"):
                qk.verify(folder)
            # A save that is refused mends the folder all the same.
            with pytest.raises(KeyboardInterrupt):
                qk.save(models[1], folder, progress=lambda *_: interrupt())
            assert which(type(models[0]).from_pretrained(folder)) == ours
            assert not [name for name in os.listdir(folder) if name.startswith(".")]
            seen.add(("error", ours))
        else:
            seen.add((which(plain), ours))
        if code == 0:
            break
    assert {(0, 0), (1, 1)} <= seen <= {(0, 0), (1, 1), ("error", 0), ("error", 1)}


def test_a_failure_at_any_step_raises_only_while_the_old_checkpoint_is_there(recwarn):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    models, outcomes = [gpt2(1), gpt2(2)], set()
    qk.save(models[1], "new")
    for step in range(45):
        qk.save(models[0], folder := Path(str(step)), max_shard_size="150KB", durable=False)
        before = files_of(folder)

        def save(step=step, folder=folder):
            stop_at(step, fail)
            qk.save(models[1], folder)

        outcomes.add(failed := in_child(save))
        visible = {name: data for name, data in files_of(folder).items() if name[0] != "."}
        assert visible == (before if failed else files_of("new"))
    assert outcomes == {0, 1}


def test_a_config_that_is_no_models_is_not_overwritten():
    Path("run").mkdir()
    Path("run/config.json").write_text('{"lr": 0.1}')
    with pytest.raises(qk.UsageError, match=r"config\.json"):
        qk.save(gpt2(1), "run")
    assert files_of("run") == {"config.json": b'{"lr": 0.1}'}
    gpt2(2).save_pretrained("run")
    qk.save(gpt2(1), "run")
    Path("run/config.json").write_text("{")
    qk.save(gpt2(1), "run")
    assert json.loads(Path("run/config.json").read_text())["n_head"] == 2


@pytest.mark.parametrize("path", ["p.safetensors", "folder"])
def test_a_private_checkpoint_stays_private(tmp_path, path):
    previous = os.umask(0o022)
    try:
        qk.save(gpt2(1), path, max_shard_size="150KB")
        for file in tmp_path.rglob("*.*"):
            file.chmod(0o600)
        for number, size in ((2, "100KB"), (1, "5GB"), (2, "100KB")):
            qk.save(gpt2(number), path, max_shard_size=size)
            assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.*")} == {0o600}
    finally:
        os.umask(previous)


AT_EXIT = """
import atexit

@atexit.register
def save():
    import torch
    import quantkeep as qk

    qk.save({"w": torch.ones(1 << 23)}, "run")
    print(qk.load_state_dict("run")["w"].sum().item())
"""


def test_a_save_at_exit():
    assert float(run_python("-c", "import torch" + AT_EXIT)) == 1 << 23


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_writers_take_turns_without_flock(monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    def write(value):
        qk.save({k: torch.full((2,), value) for k in "ab"}, "run", max_shard_size=8, durable=False)
        done.append(value)

    monkeypatch.setattr(fcntl, "flock", flock)
    done, threads = [], [threading.Thread(target=write, args=[float(n)]) for n in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(done) == 4
    assert len(set(torch.cat([*qk.load_state_dict("run").values()]).tolist())) == 1
    assert len(os.listdir("run")) == 3


def test_a_mount_that_cannot_rename_is_refused_before_any_weight_is_written(monkeypatch):
    def rename(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)
    with pytest.raises(qk.StorageError, match="bucket's URL"):
        qk.save({"w": torch.ones(2)}, "run", progress=lambda *_: pytest.fail("it wrote"))
    assert not Path("run").exists()


MANY_SHARDS = """
import resource, torch, quantkeep as qk
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
state = {str(at): torch.tensor([float(at)]) for at in range(300)}
for path in ("run", "memory://many/run"):
    qk.save(state, path, max_shard_size=4, durable=False)
    assert qk.verify(path).files == 300
    assert qk.load_state_dict(path) == qk.load_state_dict(path, mmap=True) == state
    qk.convert(path, "joined", to="float")
    assert qk.diff(path, "joined").equal
"""


def test_more_shards_than_open_files():
    run_python("-c", MANY_SHARDS)


def test_no_header_is_too_large_for_the_hub():
    """Long names stand in for many layers: the keys take 30 MB, and the manifest 130 MB."""
    generator = torch.Generator().manual_seed(0)
    noise = bytes(torch.randint(256, (20_000_000,), dtype=torch.uint8, generator=generator).numpy())
    state = {f"{at}." + "x" * 10_000: torch.tensor([float(at)]) for at in range(3000)}
    extra = {"noise": noise, "settings": ["the same for each layer" * 1000] * 3200}
    qk.save(state, "run", extra=extra, durable=False)
    keys = set()
    for file in Path("run").glob("*.safetensors"):
        assert header_size(file) < 25_000_000
        with safetensors.safe_open(file, "pt") as opened:
            keys.update(opened.keys())
    assert keys == state.keys()
    assert qk.load_extra("run") == extra


@pytest.mark.parametrize("root", ["pipeline", "memory://names/pipeline"])
def test_diffusers_downloads_the_shards_of_every_save(root):
    for _ in range(3):
        qk.save(unet(1), f"{root}/unet", max_shard_size="400KB", durable=False)
        names = {f"unet/{name}" for name in qk.inspect(f"{root}/unet").files}
        assert len(names) > 1
        assert variant_compatible_siblings(names)[0] == names


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    qk.save({"w": torch.ones(2)}, "~/run")
    assert os.listdir() == ["home"]
    assert qk.verify(Path("~/run")).tensors == len(qk.load_state_dict("home/run"))


@pytest.mark.parametrize("name", ["M.SAFETENSORS", "é" * 121 + ".safetensors", "[a].safetensors"])
def test_any_legal_name_is_one_file_that_its_folder_finds(name):
    for value in (1, 2):
        qk.save({"w": torch.tensor(value)}, Path("folder", name))
    assert os.listdir("folder") == [name]
    assert Path("folder", name).is_file()
    Path("folder/._lora.safetensors").write_bytes(b"\0\5\26\7")
    assert qk.load_state_dict("folder") == {"w": 2}
