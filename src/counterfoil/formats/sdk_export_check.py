"""Verifies an export of SDK records. It needs nothing but the file."""

import msgspec

from counterfoil.formats.sdk_export import Export, Seal, read_export
from counterfoil.ledger.checker import Report, Trust, signed_checkpoint
from counterfoil.ledger.checkpoint import Checkpoint
from counterfoil.ledger.errors import Tampered, Uncheckable
from counterfoil.ledger.leaf import Leaf, digest_of
from counterfoil.ledger.merkle import Frontier, cover, proves_inclusion
from counterfoil.ledger.sdk_chain import VERSION, Broken, End
from counterfoil.wire.jsontext import as_object


def check_export(data: bytes, trust: Trust) -> Report:
    export = read_export(data)
    end = _walk(export)
    first = end.seq - len(export.logs) + 1
    report = Report(len(export.logs), len(export.logs), None)
    report.established.append(f"Records {first:,} to {end.seq:,} are one unbroken chain.")
    if export.ledger:
        _check_seal(export.ledger, end, trust)
        report.established.append("They are in the ledger of its checkpoint.")
        if trust.key:
            report.established.append("Its checkpoint is signed by the given key.")
        if trust.kept:
            report.established.append(
                f"That ledger starts with the {trust.kept.size:,} entries of the kept checkpoint."
            )
        report.not_established += trust.caveats(export.ledger.index + 1)
    elif trust.key or trust.kept:
        raise Uncheckable("It has no `ledger` part to hold against a key or a checkpoint. An export as JSON has one.")
    else:
        report.not_established.append("That it was not written anew, or cut short. That takes JSON, with its `ledger`.")
    if any(link.get("local_verdict") is None for link in export.logs):
        report.not_established.append("The verdicts that it leaves out.")
    if first > 1:
        report.not_established.append(f"What the records before {first:,} hold. They are on earlier pages.")
    report.not_established.append("That no records follow, and the times in `created_at`, which the chain leaves out.")
    return report


def _walk(export: Export) -> End:
    if not export.logs and not export.count:
        raise Uncheckable("It holds no records, and so shows nothing.")
    if export.count not in (None, len(export.logs)):
        raise Tampered(f"It has {len(export.logs):,} records, and says that it has {export.count:,}.")
    if not any(link.get("chain_version") == VERSION for link in export.logs):
        raise Uncheckable(f"Its records are not of chain version {VERSION}.")
    page, first = export.page, export.logs[0]
    seq, previous = (page.from_seq, page.prev_chain_hash) if page else (first.get("seq"), first.get("prev_hash"))
    end = End(seq - 1, previous) if isinstance(seq, int) and seq > 1 and isinstance(previous, str) else End()
    for link in export.logs:
        if link.setdefault("org_id", export.org_id) != export.org_id:
            raise Broken(end.seq + 1, "is of another workspace")
        end.follow(link)
    if page and page.to_seq != end.seq:
        raise Tampered(f"It ends at record {end.seq:,}, and says that it ends at another.")
    return end


def _check_seal(seal: Seal, end: End, trust: Trust) -> None:
    checkpoint, leaf = signed_checkpoint(seal.key, seal.checkpoint, trust), Leaf.decode(seal.leaf)
    is_logged = proves_inclusion(seal.proof, seal.leaf, seal.index, checkpoint.size, checkpoint.root)
    if not (is_logged and leaf and leaf.log_type == "sdk" and leaf.row == digest_of(seal.row.encode())):
        raise Tampered("Its proof does not fit its checkpoint.")
    logged = msgspec.json.decode(seal.row)
    for name in ("details", "metadata", "sdk_record"):
        logged = as_object(logged).get(name)
    if as_object(logged).get("chain_hash") != end.hash:
        raise Tampered("Its last record is not the one that the ledger holds. It was written anew, or cut short.")
    if trust.kept:
        _check_growth(seal, trust.kept, checkpoint)


def _check_growth(seal: Seal, kept: Checkpoint, checkpoint: Checkpoint) -> None:
    if (kept.size, kept.root) == (checkpoint.size, checkpoint.root):
        return
    if kept.size > checkpoint.size:
        raise Uncheckable("Its checkpoint is smaller than the kept one. If a new export's is too, that is a rollback.")
    if kept.size < checkpoint.size and seal.kept_size != kept.size:
        raise Uncheckable(f"It holds no proof for the kept checkpoint. Export it again with kept_size={kept.size}.")
    tree, hashes = Frontier(), iter(seal.kept_proof)
    for wanted in (kept, checkpoint):
        for subtree, digest in zip(cover(tree.size, wanted.size), hashes, strict=False):
            tree.add(digest, subtree.level)
        if (tree.size, tree.root) != (wanted.size, wanted.root):
            raise Tampered("Its ledger does not start with the entries of the kept checkpoint.")
