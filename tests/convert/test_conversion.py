import shutil
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

from convert import CheckpointError, check_checkpoint, convert_checkpoint, open_checkpoint
from convert.orbax import layout
from tests import tiny
from tests.convert.helpers import assert_same_bits, is_unused, read_all, run_python, stacked, stored_tensors


def test_round_trip_is_bit_exact_and_self_contained(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", "hybrid")
    (source / "tokenizer.json").symlink_to(shutil.move(source / "tokenizer.json", source / "blob"))
    files = {path.name: path.read_bytes() for path in source.glob("*.j*") if "index" not in path.name}
    before = open_checkpoint(source)

    destination = convert_checkpoint(str(source), str(tmp_path / "new" / "parents" / "out"))
    shutil.rmtree(source)
    checkpoint = open_checkpoint(destination.rename(tmp_path / "moved"))

    assert_same_bits(read_all(checkpoint), stored_tensors("hybrid"))
    assert (checkpoint.config, checkpoint.generation) == (before.config, before.generation)
    assert len(files) == 5
    assert {name: (checkpoint.folder / name).read_bytes() for name in files} == files
    assert {path.name for path in tmp_path.iterdir()} == {"new", "moved"}


def test_fp8_stays_fp8(fp8_folders):
    assert_same_bits(read_all(open_checkpoint(fp8_folders["orbax"])), stored_tensors("m2-fp8"))


@pytest.mark.parametrize("global_shape", [(1,), ()])
def test_m3_loses_nothing(tmp_path, global_shape):
    """M3.1's layout has it all: MXFP8, NVFP4, activation scales and a vision tower."""
    import orbax.checkpoint.experimental.v1 as ocp

    written = {}

    def edit(tensors):
        tensors.update({name: values.reshape(global_shape) for name, values in tensors.items() if "global" in name})
        written.update(tensors)

    source = tiny.write_checkpoint(tmp_path / "source", "m3-nvfp4", edit=edit)
    (source / "preprocessor_config.json").write_text('{"patch_size": 14}')
    folder = convert_checkpoint(source, tmp_path / "out")
    for checkpoint in map(open_checkpoint, (source, folder)):
        assert_same_bits(read_all(checkpoint), stored_tensors("m3-nvfp4"))
    assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 14}'

    carried = {}
    for name, values in ocp.load(folder, checkpointable_name="set_aside").items():
        if ".experts." in name:
            carried |= {name.replace(".experts.", f".experts.{index}."): one for index, one in enumerate(values)}
        else:
            carried[name] = values
    assert_same_bits(carried, {name: values for name, values in written.items() if is_unused(name) or not values.ndim})


@pytest.mark.parametrize("piece_bytes", [1, 5000, 40000])
def test_any_bytes_survive_being_cut_into_ragged_tiles_and_pieces(tmp_path, monkeypatch, piece_bytes):
    """Random bytes include NaNs with payloads and negative zeros. All zeros is what Zarr would leave unwritten."""
    monkeypatch.setattr(layout, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(layout, "_TILE_SIDE", 40)
    written, random = {}, np.random.RandomState(0)

    def edit(tensors):
        for name, values in tensors.items():
            tensors[name] = np.frombuffer(random.bytes(values.nbytes), values.dtype).reshape(values.shape)
        tensors["lm_head.weight"] = np.zeros_like(tensors["lm_head.weight"])
        written.update(tensors)

    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "hidden_size": 67, "intermediate_size": 45}
    source = tiny.write_checkpoint(tmp_path / "source", "m2", edit=edit, **sizes)
    assert_same_bits(read_all(open_checkpoint(convert_checkpoint(source, tmp_path / "out"))), stacked(written))
    check_checkpoint(tmp_path / "out")


def test_orbax_itself_loads_the_result(fp8_folders):
    import orbax.checkpoint.experimental.v1 as ocp

    folder, expected = fp8_folders["orbax"], stored_tensors("m2-fp8")
    assert_same_bits(ocp.load(folder), expected)

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("a",)), jax.P("a"))
    targets = dict.fromkeys(expected, ocp.PLACEHOLDER)
    targets["lm_head.weight"] = jax.ShapeDtypeStruct((288, 256), ml_dtypes.bfloat16, sharding=sharding)
    head = ocp.load(folder, targets)["lm_head.weight"]
    assert head.sharding == sharding
    assert_same_bits({"head": head}, {"head": expected["lm_head.weight"]})


def test_buffers_saved_by_transformers_are_carried_but_not_loaded(tmp_path):
    import orbax.checkpoint.experimental.v1 as ocp

    buffers = {
        "model.layers.0.self_attn.slope_rate": np.arange(8).astype(ml_dtypes.bfloat16).reshape(8, 1, 1),
        "model.layers.0.self_attn.diagonal_decay": np.arange(128, dtype=np.float32).reshape(1, 8, 4, 4),
        "model.layers.0.self_attn.key_decay": np.array(3, np.float32),
    }
    source = tiny.write_checkpoint(tmp_path / "source", "dense", edit=lambda t: t.update(buffers), num_hidden_layers=1)
    folder = convert_checkpoint(source, tmp_path / "out")
    assert_same_bits(ocp.load(folder, checkpointable_name="set_aside"), buffers)
    for checkpoint in map(open_checkpoint, (source, folder)):
        assert checkpoint.tensors.keys() == stored_tensors("dense", attn_type_list=[0]).keys()


def test_progress_counts_every_byte_before_the_destination_appears(source, tmp_path):
    calls = []
    destination = tmp_path / "out"
    convert_checkpoint(source, destination, progress=lambda *call: calls.append((*call, destination.exists())))
    done, totals, existed = zip(*calls, strict=True)
    size = sum(values.nbytes for values in stored_tensors("m2", attn_type_list=[1]).values())
    assert (done[0], done[-1], set(totals), any(existed)) == (0, size, {size}, False)
    assert len(done) > 2
    assert list(done) == sorted(set(done))


@pytest.mark.parametrize("kind", ["folder", "empty folder", "file", "broken link"])
@pytest.mark.parametrize("racing", [False, True])
def test_nothing_is_overwritten(source, tmp_path, kind, racing):
    destination, inodes = tmp_path / "out", []

    def occupy(done=0, total=0):
        if done < total:
            return
        match kind:
            case "folder":
                (destination / "mine").mkdir(parents=True)
            case "empty folder":
                destination.mkdir()
            case "file":
                destination.write_text("mine")
            case "broken link":
                destination.symlink_to("nowhere")
        inodes.append(destination.lstat().st_ino)

    if not racing:
        occupy()
    with pytest.raises(CheckpointError, match="out already exists"):
        convert_checkpoint(source, destination, progress=occupy)
    assert inodes == [destination.lstat().st_ino]
    assert set(tmp_path.iterdir()) == {source, destination} | ({tmp_path / "out.partial"} if racing else set())


def test_unusable_destinations_are_refused_before_the_source_is_looked_at(source):
    for destination, message in [(source / "config.json" / "out", "Cannot write"), ("", "empty"), ("gs://a/b", "URL")]:
        with pytest.raises(CheckpointError, match=message):
            convert_checkpoint(source / "absent", destination)


def test_a_converted_checkpoint_is_not_converted_again(converted, tmp_path):
    with pytest.raises(CheckpointError, match="already an Orbax checkpoint"):
        convert_checkpoint(converted, tmp_path / "out")


def test_a_tokenizer_that_is_only_a_pointer_is_not_carried(source, tmp_path):
    (source / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is a Git LFS pointer"):
        convert_checkpoint(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("devices", [1, 2])
def test_saved_on_eight_devices_and_restored_on_fewer(fp8_folders, devices):
    assert jax.device_count() == 8
    code = """
import sys, jax, convert
from tests.convert.helpers import assert_same_bits, stored_tensors
checkpoint = convert.open_checkpoint(sys.argv[1])
mesh = jax.sharding.Mesh(jax.devices(), ("a",))
names = [name for name in checkpoint.tensors if "scale" not in name]
arrays = checkpoint.read(dict.fromkeys(names, jax.NamedSharding(mesh, jax.P("a"))))
expected = stored_tensors("m2-fp8")
assert_same_bits(arrays, {name: expected[name] for name in names})
print(*{array.size // array.addressable_data(0).size for array in arrays.values()})
"""
    assert run_python(code, fp8_folders["orbax"], devices=devices).stdout.strip() == str(devices)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_peak_memory_is_the_same_for_4_and_16_layers(tmp_path):
    def widen(tensors):
        tensors.update({name: values.astype(np.float32) for name, values in tensors.items()})

    # getrusage would report the peak of the process that this one was forked from.
    code = "import sys, convert; convert.convert_checkpoint(*sys.argv[1:]); print(open('/proc/self/status').read())"
    peaks, sizes = [], []
    for layers in (4, 16):
        source = tiny.write_checkpoint(
            tmp_path / f"hf{layers}", "m2", edit=widen, num_hidden_layers=layers, intermediate_size=1536
        )
        # With one arena, what the allocator keeps does not depend on which threads happened to run.
        status = run_python(code, source, tmp_path / f"orbax{layers}", MALLOC_ARENA_MAX="1").stdout
        peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024)
        sizes.append(sum(shard.stat().st_size for shard in source.glob("*.safetensors")))
    assert peaks[1] - peaks[0] < (sizes[1] - sizes[0]) / 4
