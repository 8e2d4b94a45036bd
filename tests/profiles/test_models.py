import pytest

from counterfoil.profiles.models import ModelProfile, model_profile


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ("openai/GPT-4o-mini", 16_384),
        ("gpt-5.1-chat-latest", 16_384),
        ("gpt-5-pro", 272_000),
        ("gpt-5-mini", 128_000),
        ("o3", 100_000),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", 64_000),
        ("claude-opus-4.6", 128_000),
        ("claude-sonnet-4-20250514", None),
    ],
)
def test_the_most_specific_rule_gives_the_maximum_output(model, tokens):
    assert model_profile(model).max_output_tokens == tokens


def test_an_unknown_model_gets_the_defaults():
    assert model_profile("qwen3-coder") == ModelProfile()


def test_only_openais_own_names_get_its_request_fields():
    fields = [model_profile(model).chat_limit_field for model in ("gpt-5", "o4-mini", "openai/gpt-5", "gpt-oss-20b")]
    assert fields == ["max_completion_tokens", "max_completion_tokens", "max_tokens", "max_tokens"]


def test_a_tag_marks_a_local_model_but_a_fine_tune_does_not():
    assert [model_profile(model).is_local for model in ("deepseek-r1:7b", "ft:gpt-4o:acme::1")] == [True, False]
