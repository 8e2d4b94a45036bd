import json

from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.wire import jsonrpc

LEAVES = st.none() | st.booleans() | st.integers() | st.text(max_size=5)
VALUES = st.recursive(LEAVES, lambda inner: st.dictionaries(st.sampled_from(["id", "_meta", "é"]), inner), max_leaves=5)


@settings(max_examples=50)
@given(VALUES, st.integers() | st.text(), st.sampled_from([None, 1]))
def test_giving_a_message_another_id_changes_nothing_else(params, new_id, indent):
    sent = {"id": 0, "method": "tools/call", "params": params}
    message = jsonrpc.read_from_client(json.dumps(sent, indent=indent, ensure_ascii=False).encode())
    line = message.with_value(("id",), new_id).with_value(("params", "_meta", "progressToken"), 1).line
    assert b"\n" not in line and json.loads(line) == sent | {"id": new_id}
