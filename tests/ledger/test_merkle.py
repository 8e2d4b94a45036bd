from base64 import b64decode
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.ledger.checkpoint import Checkpoint, Signer, VerifierKey
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.merkle import Frontier, consistency_path, cover, inclusion_path, leaf_hash, proves_inclusion
from tests.support import sizes
from tests.support.ledger import each_flipped, proves_consistency

LEAVES = [b'{"seq":%d}' % number for number in range(sizes.size(40, full=100))]
KEY = "example.org/ledger+5f5b716d+AQOhB7/zzhC+HXDdGOdLwJln5NYwm6UNXx3chmQSVTG4"
NOTE = """\
example.org/ledger
3
PbZ2Ze6owm3jQWaMHTGZ9h3kt4CoKFaaiYzkjCjZMfM=

\u2014 example.org/ledger X1txbXFomqnpK8zO1uVUUfOCv73o+M+EZgPn9dG35Kszw/3ZnU/wYF8nutmBhM7WiwBA/0LU07YsuhMwFutxjoIpRgE=
"""


def hash_of(start, end):
    """The definition in RFC 9162."""
    if end - start == 1:
        return sha256(b"\0" + LEAVES[start]).digest()
    left = 1
    while 2 * left < end - start:
        left *= 2
    return sha256(b"\1" + hash_of(start, start + left) + hash_of(start + left, end)).digest()


def test_every_proof_passes_and_fails_with_any_hash_flipped():
    tree, roots = Frontier(), {}
    for size, newest in enumerate(LEAVES, 1):
        tree.add(leaf_hash(newest))
        root = roots[size] = tree.root
        assert root == hash_of(0, size)
        for index, leaf in enumerate(LEAVES[:size]):
            proof = [hash_of(*span) for span in inclusion_path(index, size)]
            assert proves_inclusion(proof, leaf, index, size, root)
            assert not proves_inclusion(proof, leaf, index + 1, size, root)
            for *hashes, other_leaf, other_root in each_flipped([*proof, leaf, root]):
                assert not proves_inclusion(hashes, other_leaf, index, size, other_root)
        for old_size, old_root in roots.items():
            proof = [hash_of(*span) for span in consistency_path(old_size, size)]
            assert proves_consistency(proof, old_size, old_root, size, root)
            for *hashes, other_old_root, other_root in each_flipped([*proof, old_root, root]):
                assert not proves_consistency(hashes, old_size, other_old_root, size, other_root)


@given(st.integers(0, 2**62), st.integers(1, 2**62))
def test_proofs_and_covers_take_the_logarithm_of_the_size(start, length):
    end = start + length
    subtrees = list(cover(start, end))
    assert [each.start for each in subtrees] == [start, *(each.end for each in subtrees[:-1])]
    assert subtrees[-1].end == end
    assert all(each.start % 2**each.level == 0 for each in subtrees)
    assert len(subtrees) <= 2 * end.bit_length()
    assert max(len(inclusion_path(start, end)), len(consistency_path(start + 1, end)) - 1) <= end.bit_length()


def test_a_known_key_signs_a_known_checkpoint():
    signer = Signer("example.org/ledger", bytes(range(32)))
    assert (str(signer.key), signer.sign(3, hash_of(0, 3))) == (KEY, NOTE)
    checkpoint = Checkpoint.parse(NOTE)
    assert (checkpoint.size, checkpoint.root) == (3, b64decode(NOTE.split()[2]))
    assert checkpoint.is_signed_by(VerifierKey.parse(KEY))
    assert not checkpoint.is_signed_by(Signer("example.org/ledger", bytes(32)).key)


def test_padded_lines_are_the_same_note():
    assert Checkpoint.parse(NOTE.replace("\n", " \r\n")) == Checkpoint.parse(NOTE)


def test_a_witness_may_add_its_signature():
    witnessed = NOTE + Signer("witness.example", bytes(32)).sign(3, hash_of(0, 3)).splitlines()[-1]
    assert Checkpoint.parse(witnessed).is_signed_by(VerifierKey.parse(KEY))


@given(st.integers(0, len(NOTE) - 2), st.characters(codec="utf-8"))
def test_no_change_to_a_note_passes_for_another_tree(place, character):
    try:
        changed = Checkpoint.parse(NOTE[:place] + character + NOTE[place + 1 :])
        is_accepted = changed.is_signed_by(VerifierKey.parse(KEY))
    except (Tampered, Unverifiable):
        return
    assert not is_accepted or changed == Checkpoint.parse(NOTE)


@pytest.mark.parametrize("text", ["", "sk-a-key", KEY[:-1], KEY.replace("5f5b", "0000"), KEY.replace("+AQ", "+Ag")])
def test_a_damaged_key_is_refused(text):
    with pytest.raises(Unverifiable):
        VerifierKey.parse(text)
