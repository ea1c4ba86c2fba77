"""Which tokens of a chat or a completion count, and the update that they give."""

import itertools
import json
import logging

import keras
import keras_hub
import numpy as np
import pyarrow.parquet
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tfga.tasks.io.rows import Row
from tfga.tasks.prediction import PredictionRequest
from tfga.tasks.pretrained.generation import CompletionPredictor
from tfga.tasks.pretrained.language_model import hub_lm, hub_lm_corpus, hub_lm_loss

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "4"},
]


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load_examples(path, preset, **options):
    corpus = hub_lm_corpus(path, preset, validation_path=path, **options)
    return corpus.fetch(tf.data.Dataset.from_tensor_slices(corpus.train))


def decode_examples(path, preset, **options):
    """Each example's text, with brackets around its targets."""
    tokenizer, texts = keras_hub.tokenizers.Tokenizer.from_preset(preset), []
    for example in load_examples(path, preset, **options).as_numpy_iterator():
        assert list(example["inputs"][1:]) == list(example["targets"][:-1])
        pairs = [
            (example["inputs"][0], False),
            *zip(example["targets"], example["counts"], strict=True),
        ]
        texts.append("")
        for is_target, group in itertools.groupby(pairs, lambda pair: pair[1]):
            text = tokenizer.detokenize([int(token) for token, _ in group])
            texts[-1] += f"[{text}]" if is_target else text
    return texts


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_only_replies_completions_and_end_tokens_count(tmp_path, smollm2, name):
    retyped = [
        {"role": f" {x['role'].title()}", "content": x["content"], "name": None} for x in CHAT
    ]
    empty = dict.fromkeys(["messages", "prompt", "completion", "text"])
    rows = [{"messages": CHAT}, {"messages": retyped}, {"prompt": "Q: a?\nA:", "completion": " b"}]
    rows = [empty | row for row in [*rows, {"text": "Plain."}]]
    chat = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n[Hello.<|im_end|>]\n<|im_start|>user\n2+2?<|im_end|>\n"
        "<|im_start|>assistant\n[4<|im_end|>]"
    )
    assert decode_examples(write_rows(tmp_path / name, rows), smollm2) == [
        chat,
        chat,
        "<|im_start|>Q: a?\nA:[ b<|im_end|>]",
        "<|im_start|>[Plain.<|im_end|>]",
    ]


def test_a_prompt_of_messages_has_no_targets_and_content_may_come_in_parts(tmp_path, smollm2):
    reply = {"role": "assistant", "content": [{"type": "text", "text": "4"}]}
    row = {"prompt": CHAT[:4], "completion": [reply]}
    as_cells = {name: json.dumps(value) for name, value in row.items()}
    text, from_cells = decode_examples(write_rows(tmp_path / "a.jsonl", [row, as_cells]), smollm2)
    assert text == from_cells
    assert text.endswith(
        "Hello.<|im_end|>\n<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n[4<|im_end|>]"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # It has no end token.
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            [
                "user: Hi\nassistant:[ Hello.<|endoftext|>]",
                "user: Hi\nassistant: Hello.\nuser: 2+2?\nassistant:[ 4<|endoftext|>]",
            ],
        ),
        (  # It renders the last reply differently, as reasoning models do.
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}>{% else %}"
            "{% generation %}{{ '~' if loop.last }}{{ m.content + eos_token }}{% endgeneration %}"
            "{% endif %}{% endfor %}",
            ["Hi>[~Hello.<|endoftext|>]", "Hi>Hello.<|endoftext|>2+2?>[~4<|endoftext|>]"],
        ),
    ],
)
def test_each_reply_follows_the_prompt_of_generation(tmp_path, distilgpt2, template, expected):
    (tmp_path / "template.jinja").write_text(template)
    path = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT[1:]}])
    assert decode_examples(path, distilgpt2, chat_template=f"{tmp_path}/template.jinja") == expected


def test_a_template_that_drops_past_turns_keeps_every_reply(tmp_path, distilgpt2):
    template = "{{ 'A' if add_generation_prompt else 'A ' + messages[-1].content }}"
    (tmp_path / "template.jinja").write_text(template)
    path = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT[3:] * 9}])
    texts = decode_examples(path, distilgpt2, length=4, chat_template=f"{tmp_path}/template.jinja")
    assert texts == ["A[ 4<|endoftext|>]"] * 9


def test_rows_that_truncation_leaves_without_a_target_are_reported(tmp_path, distilgpt2, caplog):
    pairs = [("a b", " c"), ("a b c d e f", " g"), ("a b c", " d e f g")]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    with caplog.at_level(logging.INFO, "tfga"):
        texts = decode_examples(path, distilgpt2, length=5)
    assert texts == ["<|endoftext|>a b[ c<|endoftext|>]", "<|endoftext|>a b c[ d e]"]
    assert "3 prompts with a completion, 1 truncated to 5 tokens" in caplog.text
    assert (
        f"Left out 1 rows that have no target token within LENGTH=5: {path}, line 2." in caplog.text
    )
    with pytest.raises(tfga.InputError, match=r"0 examples.*Left out 3 rows.*Raise LENGTH"):
        load_examples(path, distilgpt2, length=2)


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": CHAT}, None, "line 2 is a chat, but the preset has no chat template"),
        ({"messages": CHAT[:2]}, "x", "line 2: the chat has no reply"),
        ({"messages": [{"from": "human"}]}, "x", "line 2, message 1: it has no 'role'"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "x", "the role is 'gpt'"),
        ({"messages": [{"role": "user"}]}, "x", "the user's 'content' is empty"),
        ({"messages": "Hi"}, "x", "line 2: 'messages' is not a JSON list"),
        ({"messages": CHAT}, "{{ raise_exception('No system.') }}", "failed: No system."),
        ({"messages": CHAT}, "{{ messages.__class__.__mro__ }}", "failed: .* is unsafe"),
        ({"messages": CHAT}, "{% if %}", "The chat template, line 1"),
        ({"prompt": "a", "completion": None}, None, "line 2: 'completion' is empty"),
        ({"question": "a"}, None, "line 2: .*'question'"),
    ],
)
def test_a_bad_row_is_rejected_with_its_line(tmp_path, distilgpt2, row, template, message):
    (tmp_path / "template.jinja").write_text(template or "")
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, row])
    with pytest.raises(tfga.InputError, match=message):
        load_examples(path, distilgpt2, chat_template=template and f"{tmp_path}/template.jinja")


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_the_completion_only_update_matches_a_full_batch(tmp_path, distilgpt2, lora_rank):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        return hub_lm(distilgpt2, lora_rank=lora_rank), keras.optimizers.SGD(0.05)

    def compute_loss(model, batch, training):
        logits = model({"token_ids": tokens[:, :-1], "padding_mask": is_token[:, :-1]})
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits)
        return tf.reduce_sum(losses[is_target[:, 1:]]), is_target.sum()

    pairs = [("Count" + " on" * (n % 4) + ":", " one" + " two" * (n % 3)) for n in range(7)]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    model, optimizer = create_model_and_optimizer()
    trainer = tfga.Trainer(model, optimizer, hub_lm_loss, 7, 3, tuning=NO_XLA)
    trainer.train(load_examples(path, distilgpt2).repeat(), 2)
    expected = create_model_and_optimizer()
    tokens, is_token, is_target = (np.zeros((7, 12), dtype) for dtype in (int, np.int32, bool))
    for row, pair in enumerate(pairs):
        prompt, completion = expected[0].preprocessor.tokenizer(list(pair))
        end = len(prompt) + len(completion) + 2
        tokens[row, :end], is_token[row, :end] = [50256, *prompt, *completion, 50256], 1
        is_target[row, len(prompt) + 1 : end] = True
    for _ in range(2):
        reference.apply_full_batch_update(*expected, compute_loss, None)
    reference.assert_all_close(model, expected[0])


def test_completions_are_greedy_in_any_batch_when_the_end_token_has_id_0(tmp_path, smollm2):
    model, prompts = hub_lm(smollm2), ["The capital of France is", "One", "Two and two"]
    tokenizer = model.preprocessor.tokenizer
    tokenizer.end_token_id = 0  # As in the base model.
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a"}])
    settings = hub_lm_corpus(path, smollm2, validation_path=path).prediction
    predictor = CompletionPredictor(PredictionRequest(path, None, settings, 4, 3), model)
    results = predictor.predict_batch(
        predictor.encode_rows([Row("", {"text": x}) for x in prompts])
    )
    for prompt, result in zip(prompts, results, strict=True):
        tokens = [tokenizer.start_token_id, *tokenizer(prompt)]
        for _ in range(3):
            inputs = {"token_ids": np.array([tokens]), "padding_mask": np.ones((1, len(tokens)))}
            tokens.append(int(np.argmax(model(inputs)[0, -1])))
        assert result == {"prediction": tokenizer.detokenize(tokens[-3:])}
    assert predictor.truncated_count == 3
