import json

from hypothesis import given
from hypothesis import strategies as st

from counterfoil.wire import jsontext
from tests.support.strategies import json_values

objects = st.dictionaries(st.text(max_size=4), json_values(), max_size=4)
styles = st.fixed_dictionaries({"indent": st.sampled_from([None, 0, "\t"]), "ensure_ascii": st.booleans()})


@given(objects, json_values(), objects, styles)
def test_replacing_a_member_changes_no_other_byte(before, old, after, style):
    def written(model):
        return json.dumps(before | {"model": model} | after, **style).encode()

    assert jsontext.replace_member(written(old), "model", "new") == written("new")


@given(objects.filter(bool), json_values(), styles)
def test_adding_a_member_keeps_the_others(members, value, style):
    edited = jsontext.add_member(json.dumps(members, **style).encode() + b"\n", "added", value)
    assert json.loads(edited) == members | {"added": value}


def test_a_repeated_member_is_replaced_everywhere():
    body = b'\xef\xbb\xbf{"model":"a","mod\\u0065l":"b"}'
    assert jsontext.replace_member(body, "model", "c") == b'\xef\xbb\xbf{"model":"c","mod\\u0065l":"c"}'
