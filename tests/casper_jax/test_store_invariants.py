"""Properties of the store that hold for any sequence of operations, leaf type and output form."""

import shutil
import stat
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from constriction import stream
from flax import nnx
from hypothesis import given, settings, stateful
from hypothesis import strategies as st

from casper_jax import Cascade
from casper_jax.cli import main
from casper_jax.codes import entropy
from casper_jax.store import file, records, weight_files
from continual_jax import UserError

FIXTURES = Path(__file__).with_name("fixtures")
NAMES, HANDLES, FILES = st.sampled_from("abc"), st.integers(0, 1), st.sampled_from(["x", "y"])


def read_values(store):
    return {name: store.get(name) for name in store}


class StoreMachine(stateful.RuleBasedStateMachine):
    """Models handles and files as dicts. Each value is added once, so it identifies a version."""

    def __init__(self):
        super().__init__()
        self.directory, self.value_count = Path(tempfile.mkdtemp()), 0
        self.stores, self.handles, self.files = [Cascade(), Cascade()], [{}, {}], {}
        # The (name, value) pairs that each handle and file knows to be removed or replaced.
        self.dropped = {0: set(), 1: set(), "x": set(), "y": set()}
        self.seen = [{}, {}]

    def teardown(self):
        shutil.rmtree(self.directory)

    def drop_version(self, handle, name):
        if name in self.handles[handle]:
            self.dropped[handle].add((name, self.handles[handle].pop(name)))

    @stateful.initialize(has_copy=st.booleans(), is_shared=st.booleans())
    def create_files(self, has_copy, is_shared):
        """From empty stores, random steps rarely reach a save that has to merge."""
        for name in "ab":
            self.put_network(0, name)
        self.save_file(0, "x")
        if has_copy:
            self.copy_file()
        if is_shared:
            self.load_file(1, "x")

    @stateful.rule(handle=HANDLES, name=NAMES)
    def put_network(self, handle, name):
        self.value_count += 1
        store = self.stores[handle]
        (store.replace if name in store else store.add)(name, self.value_count)
        self.drop_version(handle, name)
        self.handles[handle][name] = self.value_count

    @stateful.rule(handle=HANDLES, name=NAMES)
    def remove_network(self, handle, name):
        if name in self.handles[handle]:
            self.stores[handle].remove(name)
            self.drop_version(handle, name)

    @stateful.rule(handle=HANDLES, name=NAMES)
    def fail_addition(self, handle, name):
        with pytest.raises(UserError):
            self.stores[handle].add_many({name: 0, "invalid": np.nan})

    @stateful.rule(handle=HANDLES, path=FILES)
    def load_file(self, handle, path):
        if path in self.files:
            self.stores[handle] = Cascade.load(self.directory / path)
            self.handles[handle], self.dropped[handle] = {**self.files[path]}, {*self.dropped[path]}
            self.seen[handle] = {path: {**self.files[path]}}

    @stateful.rule(path=FILES)
    def delete_file(self, path):
        (self.directory / path).unlink(missing_ok=True)
        self.files.pop(path, None)
        self.dropped[path] = set()

    @stateful.rule()
    def copy_file(self):
        if "x" in self.files and not any("y" in seen for seen in self.seen):
            shutil.copy(self.directory / "x", self.directory / "y")
            self.files["y"], self.dropped["y"] = {**self.files["x"]}, {*self.dropped["x"]}

    @stateful.rule(handle=HANDLES, path=FILES)
    def save_file(self, handle, path):
        handle_items, file_items = self.handles[handle].items(), self.files.get(path, {}).items()
        try:
            self.stores[handle].save(self.directory / path)
        except UserError:
            replaced_here_and_removed_there = {
                name for name, _ in self.dropped[handle] & self.dropped[path]
            } & (self.handles[handle].keys() - self.files[path].keys())
            assert file_items - handle_items or replaced_here_and_removed_there, "no conflict"
            return
        saved = read_values(self.stores[handle])
        dropped = self.dropped[handle] | self.dropped[path]
        # Nothing is lost unless someone removed or replaced it, and nothing is invented.
        assert (handle_items | file_items) - dropped <= saved.items() <= handle_items | file_items
        # A version that this handle dropped returns only if another writer has since saved it.
        newly_saved = file_items - self.seen[handle].get(path, dict(file_items)).items()
        assert (saved.items() - handle_items) & self.dropped[handle] <= newly_saved
        self.handles[handle] = saved
        self.files[path] = {**saved}
        self.seen[handle][path] = {**saved}
        self.dropped[handle], self.dropped[path] = dropped, {*dropped}

    @stateful.invariant()
    def check_contents(self):
        assert [read_values(store) for store in self.stores] == self.handles
        for path, expected in self.files.items():
            assert read_values(Cascade.load(self.directory / path)) == expected


TestStoreMachine = StoreMachine.TestCase
TestStoreMachine.settings = settings(max_examples=60, stateful_step_count=30)


def test_a_replacement_conflicts_with_a_removal_but_not_with_a_recreated_file(tmp_path):
    store, path = Cascade(), tmp_path / "store"
    store.add("a", 1)
    store.save(path)
    path.unlink()
    Cascade().save(path)
    store.replace("a", 2)
    store.save(path)
    other = Cascade.load(path)
    assert read_values(other) == {"a": 2}
    other.remove("a")
    other.save(path)
    store.replace("a", 3)
    with pytest.raises(UserError, match="another version of 'a', or none"):
        store.save(path)


def test_a_removal_propagates_to_a_backup_and_is_not_reverted(tmp_path):
    store = Cascade()
    store.add_many({"public": 1, "private": 2})
    store.save(tmp_path / "main")
    shutil.copy(tmp_path / "main", tmp_path / "backup")
    store.remove("private")
    for name in ("backup", "main"):
        store.save(tmp_path / name)
        assert list(Cascade.load(tmp_path / name)) == ["public"]


def test_saving_to_a_recreated_file_drops_no_network(tmp_path):
    first_store, second_store = Cascade(), Cascade()
    first_store.add("a", 1)
    first_store.save(tmp_path / "store")
    (tmp_path / "store").unlink()
    second_store.add("b", 2)
    for store in (second_store, first_store):
        store.save(tmp_path / "store")
    assert read_values(Cascade.load(tmp_path / "store")) == {"a": 1, "b": 2}


def test_a_removal_that_the_file_no_longer_lists_is_not_undone(tmp_path):
    store = Cascade()
    store.add_many({str(index): index for index in range(records.MAX_SUPERSEDED + 1)})
    store.save(tmp_path / "store")
    stale_store = Cascade.load(tmp_path / "store")
    for name in list(store):
        store.remove(name)
    store.save(tmp_path / "store")
    with pytest.raises(UserError, match="another version of '0', or none"):
        stale_store.save(tmp_path / "store")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_save_preserves_the_file_permissions(tmp_path, mode):
    Cascade().save(tmp_path / "store")
    (tmp_path / "store").chmod(mode)
    Cascade().save(tmp_path / "store")
    assert stat.S_IMODE((tmp_path / "store").stat().st_mode) == mode


def test_an_addition_neither_copies_nor_serialises_the_other_networks(monkeypatch):
    store, sizes, serialise = Cascade(max_bytes=10**6), [], file.serialise
    store.add("first", 0)
    snapshot = store.state
    store.add("second", 0)
    entries = store._reader.state.entries
    monkeypatch.setattr(file, "serialise", lambda s: sizes.append(len(s.entries)) or serialise(s))
    for index in range(5):
        store.add(str(index), index)
    assert store._reader.state.entries is entries and sizes == [1] * 5
    assert list(snapshot.entries) == ["first"]


OUTPUT_FORMS = {
    "plain": lambda y, valid, x: y,
    "masked": lambda y, valid, x: jnp.where(valid, y, -1e9),
    "masked by infinity": lambda y, valid, x: jnp.where(valid, y, -jnp.inf),
    "masked by addition": lambda y, valid, x: y - 1e3 * ~valid,
    "row offset": lambda y, valid, x: y + 1e3 * x[:, :1],
    "log-probabilities": lambda y, valid, x: jax.nn.log_softmax(jnp.where(valid, y, -1e9)),
}


@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_masks_and_offsets_do_not_conceal_changed_predictions(form):
    def apply(params, x):
        valid = (jnp.arange(6) < 3) == (x[:, :1] > 0)
        return OUTPUT_FORMS[form](jnp.tanh(x @ params["a"]) @ params["w"], valid, x)

    rng = np.random.default_rng(0)
    params = {"a": rng.normal(size=(32, 32)) / 5, "w": rng.normal(size=(32, 6))}
    params = jax.tree.map(np.float32, params)
    x, x_unseen = np.split(rng.normal(size=(31500, 32)).astype("f"), [1500])
    changed_fraction = {}
    for classifier in (True, False):
        store = Cascade()
        store.add("policy", params, apply=apply, inputs=x, classifier=classifier)
        assert store.describe()[0].code != "exact"
        before, after = (apply(p, x_unseen).argmax(axis=1) for p in (params, store.get("policy")))
        changed_fraction[classifier] = float(np.mean(before != after))
    assert changed_fraction[False] <= changed_fraction[True] <= 0.018


def test_an_offset_that_varies_with_the_inputs_does_not_loosen_a_regression():
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=32).astype("f"), rng.normal(size=(500, 32)).astype("f")
    store = Cascade()
    store.add("residual", weights, apply=lambda w, x: 1e3 * x[:, 0] + x @ w, inputs=x)
    assert np.std(x @ (store.get("residual") - weights)) < 0.002 * np.std(x @ weights)


@pytest.mark.parametrize("jitter", [0, 1e-4])
@pytest.mark.parametrize("options", [{"classifier": True}, {"tolerance": 0.1}])
def test_duplicates_of_a_few_inputs_give_exact_storage(jitter, options):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(32, 12)).astype("f")
    x = np.tile(rng.normal(size=(4, 32)), (100, 1)) + jitter * rng.normal(size=(400, 32))
    store = Cascade()
    store.add("a", weights, apply=lambda w, x: x @ w, inputs=x.astype("f"), **options)
    np.testing.assert_array_equal(store.get("a"), weights)


DTYPES = ["bool", "uint8", "int32", "int64", "uint64", "float8_e4m3fn", "float8_e5m2", "bfloat16"]
DTYPES += ["float32", "float64", "complex64"]


@given(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3), st.booleans())
@settings(max_examples=15)
def test_each_dtype_is_preserved_by_get_get_many_and_export(
    tmp_path_factory, dtypes, is_safetensors
):
    directory, store = tmp_path_factory.mktemp("export"), Cascade()
    values = {"int64": 2**53 + 1, "uint64": 2**63 + 1, "float64": 1 / 3}
    tree = {5 * i: np.full((2, 3), values.get(d, 1), jnp.dtype(d)) for i, d in enumerate(dtypes)}
    store.add("n", tree)
    store.save(directory / "store")
    store = Cascade.load(directory / "store")
    path = directory / f"n{'.safetensors' * is_safetensors}"
    assert main(["get", str(directory / "store"), "n", str(path)]) == 0
    exported, stacked = weight_files.read_weights(path)[0], store.get_many("nn")
    for key, expected in tree.items():
        for actual in (store.get("n")[key], stacked[key][1], exported[str(key)]):
            assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize(
    ("tree", "name", "message"),
    [
        ({"a/b": np.ones(1), "a": {"b": np.ones(1)}}, "n.safetensors", "the one name 'a/b'"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "n", "the one name 'a.b'"),
        ({"key": "key"}, "n.safetensors", "cannot hold the random key 'key'"),
        ({"a": np.ones(0)}, "n", "Orbax cannot hold 'a'"),
    ],
)
def test_an_export_that_would_lose_a_leaf_is_rejected(tmp_path, capsys, tree, name, message):
    store = Cascade()
    store.add("n", jax.tree.map(lambda x: jax.random.key(0) if isinstance(x, str) else x, tree))
    store.save(store_path := tmp_path / "store")
    paths_before = set(tmp_path.iterdir())
    assert main(["get", str(store_path), "n", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == paths_before


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "v1", "manager", "manager/10", "manager/10/default"])
def test_an_nnx_state_round_trips_from_each_orbax_layout(tmp_path, layout):
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(2, 2, rngs=rngs) for _ in range(11)]
    state = nnx.state(nnx.List([*layers, nnx.Dropout(0.1, rngs=rngs)]))
    if layout == "plain":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / layout, state)
    elif layout == "v1":
        ocp.v1.save(tmp_path / layout, state)
    else:
        with ocp.CheckpointManager(tmp_path / "manager") as manager:
            manager.save(9, args=ocp.args.StandardSave({"earlier": np.ones(1)}))
            manager.save(10, args=ocp.args.StandardSave(state))
    store_path = str(tmp_path / "store")
    assert main(["add", store_path, "n", str(tmp_path / layout)]) == 0
    assert main(["get", store_path, "n", str(tmp_path / "copy")]) == 0
    with ocp.StandardCheckpointer() as checkpointer:
        exported = checkpointer.restore(tmp_path / "copy", state)
    for actual in (Cascade.load(store_path).get("n", like=state), exported):
        is_equal = jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), actual, state)
        assert jax.tree.all(is_equal)


@pytest.mark.parametrize("version", [3, 4])
def test_a_library_that_decodes_differently_is_detected(version, monkeypatch):
    def make_model(index):
        count = entropy.SCALE_COUNT if index is None else 2 * entropy.get_max_magnitude(index) + 1
        return stream.model.Categorical(np.arange(1.0, count + 1), perfect=False)

    store = Cascade.load(FIXTURES / f"format-{version}.casper")
    monkeypatch.setattr(entropy, "_make_model", make_model)
    monkeypatch.setattr(entropy, "passes_self_test", entropy.passes_self_test.__wrapped__)
    with pytest.raises(UserError, match="decodes this store wrongly"):
        read_values(store)


def test_a_format_4_store_returns_its_attached_files():
    files = Cascade.load(FIXTURES / "format-4.casper").get_files("rounded")
    assert files == {"docs/README.md": b"A model card."}
