import hashlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casper_jax import Cascade
from casper_jax.hypernetworks import network, sdr
from casper_jax.store import file
from continual_jax.errors import UserError
from continual_jax.runs.checkpoints import flatten_tree

# Written by release 0.1.0, and never to be rewritten. The .npz has each network as it was added
# (`added/NAME/PATH`) and as that release read it back (`read/NAME/PATH`).
FORMAT_1 = Path(__file__).with_name("fixtures") / "format-1.casper"
RECORDED = dict(np.load(FORMAT_1.with_suffix(".npz")))
NAMES = ["seeded", "measured", "started", "residual"]


def assert_as_recorded(cascade, names, version, tolerance):
    actual = flatten_tree({version: {name: cascade.get(name) for name in names}})
    prefixes = tuple(f"{version}/{name}/" for name in names)
    assert actual.keys() == {key for key in RECORDED if key.startswith(prefixes)}
    for key, array in actual.items():
        expected = RECORDED[key]
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        assert np.linalg.norm(array - expected) <= tolerance * np.linalg.norm(expected), key


def test_a_store_of_format_1_opens_with_the_same_values():
    cascade = Cascade.load(FORMAT_1)
    assert (list(cascade), cascade.levels, list(cascade.state.root_payloads)) == (
        NAMES,
        2,
        NAMES[:3],
    )
    assert_as_recorded(cascade, NAMES, "read", 1e-4)
    # The sketches still give the errors in the header.
    header_errors = np.array([entry.error for entry in cascade.state.entries.values()])
    reported = [network.error for network in cascade.describe()]
    np.testing.assert_allclose(reported, header_errors, rtol=0.05)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_store_of_a_later_format_opens_with_the_same_values(version):
    cascade = Cascade.load(path := FORMAT_1.with_stem(f"format-{version}"))
    assert [network.code for network in cascade.describe()] == list(cascade)
    actual = flatten_tree({n: cascade.get(n) for n in cascade})
    recorded = np.load(path.with_suffix(".npz"))
    assert actual.keys() == recorded.keys()
    for key, array in actual.items():
        tolerance = 1e-5 if key.startswith("root") else 0
        np.testing.assert_allclose(array, recorded[key], rtol=0, atol=tolerance, strict=True)


def test_a_format_1_store_preserves_its_values_when_saved_again(tmp_path):
    Cascade.load(FORMAT_1).save(tmp_path / "store")
    assert (tmp_path / "store").read_bytes().startswith(b"CASPER\x04")
    assert_as_recorded(Cascade.load(tmp_path / "store"), NAMES, "read", 1e-4)


def test_a_store_of_format_1_takes_new_networks(family, tmp_path):
    cascade = Cascade.load(path := shutil.copy(FORMAT_1, tmp_path))
    cascade.add("new", family.make_fine_tuned(5), tolerance=0.05)
    cascade.save(path)
    cascade = Cascade.load(path)
    assert "new" in cascade.state.root_payloads
    assert_as_recorded(cascade, set(NAMES) - {"measured"}, "added", 0.05)
    assert all(network.error <= network.tolerance for network in cascade.describe())


@pytest.mark.slow
def test_another_process_regenerates_the_same_weights(tmp_path):
    script = (
        "import sys, numpy, casper_jax; cascade = casper_jax.Cascade.load(sys.argv[1])"
        "\nnumpy.save(sys.argv[2], cascade.get('seeded')['Dense_0']['kernel'])"
    )
    subprocess.run([sys.executable, "-c", script, FORMAT_1, tmp_path / "kernel.npy"], check=True)
    expected = Cascade.load(FORMAT_1).get("seeded")["Dense_0"]["kernel"]
    np.testing.assert_array_equal(np.load(tmp_path / "kernel.npy"), expected)


@given(st.data(), st.booleans())
def test_any_flipped_bit_or_truncation_is_detected(tmp_path_factory, data, truncate):
    damaged = bytearray(FORMAT_1.read_bytes())
    offset = data.draw(st.integers(0, len(damaged) - 1))
    damaged[offset] ^= 1 << data.draw(st.integers(0, 7))
    path = tmp_path_factory.mktemp("damaged") / "store"
    path.write_bytes(damaged[:offset] if truncate else damaged)
    with pytest.raises(UserError, match=r"damaged$"):
        Cascade.load(path)


def test_a_newer_format_is_rejected(tmp_path):
    body = b"CASPER\x05\x00" + FORMAT_1.read_bytes()[8:-32]
    (tmp_path / "store").write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(UserError, match="has format 5, newer than"):
        Cascade.load(tmp_path / "store")


def test_a_store_is_rejected_if_seeded_values_would_differ(monkeypatch):
    monkeypatch.setattr(file, "_compute_fingerprint", file._compute_fingerprint.__wrapped__)
    monkeypatch.setattr(sdr, "_ID_MULTIPLIER", 3)
    with pytest.raises(UserError, match="other seeded values"):
        Cascade.load(FORMAT_1)


def test_saving_never_overwrites_another_kind_of_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UserError, match="is not a Casper store"):
        Cascade().save(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_an_empty_cascade_is_saved_with_its_settings(tmp_path):
    Cascade(fan_out=3).save(tmp_path / "new" / "store")
    loaded = Cascade.load(tmp_path / "new" / "store")
    assert (len(loaded), loaded.settings.fan_out, loaded.describe()) == (0, 3, [])


def test_a_first_get_under_jit_does_not_break_later_calls():
    network.get_initial_weights.cache_clear()
    cascade = Cascade.load(FORMAT_1)
    traced = jax.jit(lambda: [cascade.get(name) for name in NAMES])()
    jax.tree.map(np.testing.assert_array_equal, traced, [cascade.get(name) for name in NAMES])
    assert_as_recorded(Cascade.load(FORMAT_1), NAMES, "read", 1e-4)


def load_values(path):
    cascade = Cascade.load(path)
    return {name: cascade.get(name) for name in cascade}


@pytest.fixture
def store_path(tmp_path):
    cascade = Cascade()
    cascade.add_many({"a": 1, "b": 2, "c": 3})
    cascade.save(tmp_path / "store")
    return tmp_path / "store"


def test_two_handles_changes_to_different_networks_are_merged(store_path):
    first_handle = Cascade.load(store_path)
    second_handle = Cascade.load(store_path)
    new_handle = Cascade()
    first_handle.replace("a", 10)
    first_handle.remove("b")
    second_handle.rename("c", "d")
    new_handle.add("e", 5)
    for cascade in (first_handle, second_handle, new_handle, first_handle):
        cascade.save(store_path)
    assert load_values(store_path) == {"a": 10, "d": 3, "e": 5}
    assert list(first_handle) == ["a", "d", "e"]


@pytest.mark.parametrize("change", [lambda c: c.replace("a", 20), lambda c: c.remove("a")])
def test_a_save_that_conflicts_with_another_handles_change_is_rejected(store_path, change):
    first_handle, second_handle = Cascade.load(store_path), Cascade.load(store_path)
    first_handle.replace("a", 10)
    first_handle.save(store_path)
    change(second_handle)
    with pytest.raises(UserError, match="now holds another version of 'a'"):
        second_handle.save(store_path)
    with pytest.raises(UserError, match="a store of other settings"):
        Cascade(seed=1).save(store_path)
    assert load_values(store_path)["a"] == 10
    second_handle.save(store_path, overwrite=True)
    assert load_values(store_path).get("a") != 10


def test_concurrent_writers_lose_no_network(store_path):
    def add_and_save(index):
        cascade = Cascade.load(store_path)
        cascade.add(str(index), index)
        cascade.save(store_path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_and_save, range(24)))
    assert load_values(store_path) == {"a": 1, "b": 2, "c": 3} | {str(n): n for n in range(24)}


@pytest.mark.slow
def test_one_handles_root_refit_is_merged_and_a_second_is_rejected(family, tmp_path):
    cascade, path = family.make_cascade(), tmp_path / "store"
    cascade.add("0", family.make_fine_tuned(0))
    cascade.save(path)
    handles = {name: Cascade.load(path) for name in "123"}
    for name, handle in handles.items():
        handle.add(name, 7 if name == "2" else family.make_fine_tuned(int(name)))
    handles["1"].save(path)
    handles["2"].save(path)
    with pytest.raises(UserError, match=r"another version|refitted meanwhile"):
        handles["3"].save(path)
    assert list(load_values(path)) == ["0", "1", "2"]
    assert family.compute_weight_error(load_values(path)["1"], family.make_fine_tuned(1)) <= 0.05
