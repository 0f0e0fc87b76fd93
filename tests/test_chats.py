import pytest

from secateurs._inputs.chats import as_messages


@pytest.mark.parametrize("role", ["user", "User", " USER ", "Human"])
def test_a_role_reaches_the_chat_template_in_its_usual_spelling(role):
    turns = [{"role": role, "content": "Hello"}, {"from": "GPT", "value": None}]
    assert as_messages("line 1", [turns]) == [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": ""},
    ]


def test_an_unknown_role_and_other_keys_stay():
    turn = {"role": "Narrator", "content": "Once", "name": "first"}
    assert as_messages("line 1", [[turn]]) == [turn]
