"""Tools, tool calls and reasoning, through real chat templates and beside TRL."""

import json

import pytest
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import cb_transformers as cbt
from cb_transformers.data.chats import as_conversation, encode_conversation, read_conversations
from cb_transformers.data.language_rows import language_rows

from .. import tiny
from .. import tiny_tokenizers as real
from ..tasks.test_generation import turn

TOWN = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells of rain.", "parameters": TOWN}}]


def calling(content="", **arguments):
    call = {"id": "call00001", "type": "function", "function": {"name": "forecast", "arguments": arguments}}
    return turn("assistant", content) | {"tool_calls": [call]}


def thinking(content, reasoning):
    return turn("assistant", content) | {"reasoning_content": reasoning}


ASKED, ANSWER = turn("user", "Rain?"), turn("tool", "wet") | {"tool_call_id": "call00001", "name": "forecast"}
CHATS = {
    "plain": {"messages": [ASKED, turn("assistant", "Rain?"), turn("user", "Sure?"), turn("assistant", "Yes. 汤")]},
    "call": {"messages": [ASKED, calling(town="Oslo")], "tools": TOOLS},
    "calls": {
        "messages": [ASKED, calling("Wait.", town="Oslo"), ANSWER, turn("assistant", "It will.")],
        "tools": json.dumps(TOOLS),
    },
    "reasoning": {"messages": [ASKED, thinking("Yes.", "Clouds."), turn("user", "Sure?"), thinking("No.", "Wind.")]},
    "direct": {"messages": [ASKED, turn("assistant", "Yes.")], "chat_template_kwargs": {"enable_thinking": False}},
}
# What each template has a place for.
PLAIN, WITH_TOOLS = ["plain", "direct"], ["plain", "direct", "call", "calls"]
TEMPLATES = {
    **dict.fromkeys(["gemma3", "llama3", "mistral", "phi3", "smollm2"], PLAIN),
    **dict.fromkeys(["llama3_1", "qwen2_5"], WITH_TOOLS),
    **dict.fromkeys(["glm4moe", "gptoss", "lfm2_2_5_v2", "qwen3", "qwen3_6"], tuple(CHATS)),
}


def as_data(chats, completion=False):
    rows = [{"tools": [], "chat_template_kwargs": {}} | chat for chat in chats]
    for row in rows if completion else ():
        *row["prompt"], last = row.pop("messages")
        row["completion"] = [last]
    rows = [row | {"tools": json.dumps(row["tools"])} if isinstance(row["tools"], list) else row for row in rows]
    return Dataset.from_list(rows, on_mixed_types="use_json")


def ours(tokenizer, data):
    return language_rows(data, tokenizer, "text", 8192, split=False)[0].to_list()


def trls(tokenizer, data, folder):
    """Without what follows the last token learned, which counts for nothing."""
    only_replies = "messages" in data.column_names
    args = SFTConfig(str(folder), assistant_only_loss=only_replies, max_length=None, use_cpu=True, bf16=False)
    stock = real.backbone(tokenizer, transformers.AutoModelForCausalLM)
    for row in SFTTrainer(stock, args, train_dataset=data, processing_class=tokenizer).train_dataset:
        end = max(place for place, label in enumerate(row["labels"]) if label >= 0) + 1
        yield {"input_ids": row["input_ids"][:end], "labels": row["labels"][:end]}


def learned(tokenizer, chat):
    ids, marks = encode_conversation(tokenizer, as_conversation(chat["messages"], tools=chat.get("tools")))
    return tokenizer.decode([token for token, mark in zip(ids, marks, strict=True) if mark])


@pytest.mark.parametrize("completion", [False, True], ids=["messages", "completion"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_learned_are_those_of_trl(name, completion, tmp_path):
    tokenizer = real.with_template(real.byte_level(), name)
    data = as_data([CHATS[kind] for kind in TEMPLATES[name]], completion)
    assert ours(tokenizer, data) == list(trls(tokenizer, data, tmp_path))


@pytest.mark.parametrize("name", ["gemma3", "gptoss", "llama3_1", "qwen2_5", "qwen3"])
def test_a_tokenizer_written_in_python_learns_the_same(name):
    fast, slow = (real.with_template(real.TOKENIZERS[kind](), name) for kind in ("gpt2", "byt5"))
    slow.bos_token = slow.eos_token
    for kind in set(TEMPLATES[name]) - {"direct"}:
        assert learned(slow, CHATS[kind]) == learned(fast, CHATS[kind])


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("qwen2_5", "calls", 'Wait.\n<tool_call>\n{"name": "forecast", "arguments": {"town": "Oslo"}}\n</tool_call>'
         "<|im_end|>\nIt will.<|im_end|>\n"),
        ("qwen3", "reasoning", "Yes.<|im_end|><think>\nWind.\n</think>\n\nNo.<|im_end|>\n"),
        ("phi3", "plain", "Rain?<|end|>Yes. 汤<|end|>\n<|endoftext|>"),
    ],
)  # fmt: skip
def test_replies_are_found_in_a_template_that_trl_does_not_know(name, kind, expected):
    tokenizer = real.with_template(real.byte_level(), name)
    tokenizer.chat_template += "{#- edited #}"
    assert learned(tokenizer, CHATS[kind]) == expected


@pytest.mark.parametrize(
    ("chat", "lost"),
    [
        (CHATS["call"], "`tools`"),
        ({"messages": CHATS["call"]["messages"]}, "the tool calls"),
        (CHATS["reasoning"], "the last reply's reasoning"),
        (CHATS["plain"] | {"chat_template_kwargs": '{"persona": "cook"}'}, "`persona`"),
    ],
)
def test_what_a_template_has_no_place_for_is_refused(chat, lost):
    with pytest.raises(ValueError, match=f"row 0: .* leaves out {lost}"):
        ours(real.with_template(real.byte_level(), "smollm2"), Dataset.from_list([chat]))


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss"])
def test_an_unknown_template_that_mixes_calls_with_their_results_is_refused(name):
    tokenizer = real.with_template(real.byte_level(), name)
    tokenizer.chat_template += "{#- edited #}"
    with pytest.raises(ValueError, match="cannot be told apart"):
        learned(tokenizer, CHATS["calls"])


def test_a_template_that_drops_the_replies_is_refused():
    with pytest.raises(ValueError, match="leaves out the replies"):
        learned(real.with_template(real.byte_level(), "smolvlm"), CHATS["plain"])


def test_keys_that_arrow_fills_in_are_not_learned_but_a_null_in_json_is():
    chats = [{"messages": [ASKED, calling(None, **each)]} for each in ({"town": "Oslo"}, {"day": 2, "unit": None})]
    filled, as_json = (
        [chat.replies for chat in read_conversations(Dataset.from_list(chats, on_mixed_types=each))]
        for each in (None, "use_json")
    )
    assert [json.loads(reply)["arguments"] for reply in filled] == [{"town": "Oslo"}, {"day": 2}]
    assert [json.loads(reply)["arguments"] for reply in as_json] == [{"town": "Oslo"}, {"day": 2, "unit": None}]


def test_parts_of_text_are_one_text_and_an_image_is_refused():
    parts = [{"type": "text", "text": "Take "}, {"type": "text", "text": "a coat."}]
    assert as_conversation([ASKED, turn("assistant", parts)]).replies == "Take a coat."
    with pytest.raises(ValueError, match="nothing but text"):
        as_conversation([turn("user", [{"type": "image"}]), turn("assistant", parts)])


def test_a_concept_may_be_called_tools():
    assert read_conversations(Dataset.from_list([CHATS["plain"] | {"tools": 1.0}]))[0].keywords == {}


@pytest.mark.parametrize("streamed", [False, True])
def test_the_trainer_and_explain_pass_the_tools_on(streamed, tmp_path):
    model = real.language_model(real.with_template(real.byte_level(), "qwen2_5"))
    data = Dataset.from_list([CHATS["call"] | {"label": name} for name in tiny.CONCEPTS])
    args = tiny.arguments(tmp_path, max_length=2000, max_steps=1)
    rows = cbt.CBTrainer(model, args, train_dataset=data.to_iterable_dataset() if streamed else data).train_dataset
    ids = list(next(iter(rows))["input_ids"])
    assert "Tells of rain." in model.processing_class.decode(ids)
    explanation = cbt.explain(model, data.take(1))[0]
    assert [token.id for token in explanation.tokens] == ids[-len(explanation.tokens) :]
    assert explanation == cbt.explain(model, CHATS["call"]["messages"], tools=TOOLS)


def test_stream_gives_the_template_its_keywords():
    model = real.language_model(real.with_template(real.byte_level(), "qwen3"))
    keywords, seen = {"tools": TOOLS, "enable_thinking": False}, []

    def allowed(_, ids):
        seen.append(ids.tolist())
        return [65]

    steps = list(cbt.stream(model, "Rain?", max_new_tokens=2, prefix_allowed_tokens_fn=allowed, **keywords))
    prompt = model.processing_class.apply_chat_template([ASKED], add_generation_prompt=True, **keywords)
    assert seen[0] == prompt["input_ids"]
    explanation = cbt.explain(model, "".join(step.text for step in steps), prompt="Rain?", **keywords)
    assert explanation.tokens[-1].concepts == pytest.approx(steps[-1].concepts, abs=1e-5)
    with pytest.raises(ValueError, match="enable_thinking"):
        list(cbt.stream(tiny.chat_model(), "soup", enable_thinking=False))
