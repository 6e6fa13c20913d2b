import pytest

from continual_jax.runs import identity

ER = "continual_jax.learners.er"


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_digest"),
    [
        ("learners/er.py", "draws=1", "draws=0", True),
        ("learners/buffer.py", "arrival_index + 1", "arrival_index + 2", True),
        ("examples.py", "stable=True", "stable=False", True),
        ("learners/er.py", "Experience replay", "Rehearsal", False),
        ("learners/er.py", "\ndef er(", "\n# A comment.\n\ndef er(", False),
        ("learners/der.py", "draws=1", "draws=0", False),
    ],
)
def test_the_digest_changes_only_for_code_that_the_module_imports(
    file, old, new, changes_digest, monkeypatch
):
    original_digest, path = identity.hash_source(ER), identity._ROOT / "continual_jax" / file
    assert old in path.read_text()
    monkeypatch.setitem(
        identity._SOURCE_AT_IMPORT, path, path.read_text().replace(old, new).encode()
    )
    assert (identity.hash_source(ER) != original_digest) == changes_digest
