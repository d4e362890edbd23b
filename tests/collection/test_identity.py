"""What the probe of a store tells apart. test_one_change.py tries many more changes."""

import shutil
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import gradattr
from gradattr import GradattrError
from tests.collection.test_one_change import ROWS, edit, save_adapter, scaled_loss
from tests.collector_internals import interrupt_once
from tests.data.support import jsonl, written
from tests.tiny import CHATML, save_tiny, tiny_model, tiny_tokenizer, token_rows


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(Path("rows.jsonl"), jsonl(ROWS))


def collect(out, model="model", data="rows.jsonl", **options):
    return gradattr.collect(model, data, out=out, proj_dim=64, **options)


def of_length(tokens):
    return [{"input_ids": list(range(3, 3 + tokens))}]


def test_rope_settings_of_rows_past_the_probe_are_not_taken_for_harmless():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32, "factor": 16.0}
    save_tiny("model", rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4})
    collect("train", data=of_length(50))
    edit("model/config.json", "rope_parameters.long_factor", [4.0] * 4)
    with pytest.raises(GradattrError, match="long_factor"):
        gradattr.score("train", collect("target", data=of_length(50)))


def test_half_precision_tells_a_small_edit_from_a_harmless_one():
    save_tiny("model")
    collect("half", dtype="bfloat16")
    assert gradattr.score("half", collect("full", data=of_length(9))).shape == (len(ROWS), 1)
    edit("model/config.json", "use_cache", False)
    assert len(collect("half")) == len(ROWS) and len(gradattr.collect(like="half", data=of_length(9))) == 1
    edit("model/config.json", "rms_norm_eps", 1e-3)
    with pytest.raises(GradattrError, match="rms_norm_eps"):
        collect("half")


def test_an_attention_kernel_that_leaves_out_the_soft_cap_is_another_model(monkeypatch):
    def uncapped(*arguments, softcap=None, **more):
        """As sdpa is in transformers 5.17. Later versions refuse a soft cap."""
        return sdpa_attention_forward(*arguments, **more)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", uncapped)
    model, tokenizer = tiny_model("gemma2", attn_logit_softcapping=0.01, query_pre_attn_scalar=1), tiny_tokenizer()
    for name in ("eager", "sdpa"):
        model.config._attn_implementation = name
        collect(name, model, tokenizer=tokenizer)
    with pytest.raises(GradattrError, match="probe"):
        gradattr.score("eager", "sdpa")
    save_tiny("model")
    assert np.array_equal(collect("s", attention="eager"), collect("s", attention="sdpa"))


def test_every_checkpoint_of_a_series_is_probed():
    for step in (1, 2):
        save_tiny(f"run/checkpoint-{step}", seed=step)
    series = partial(gradattr.collect, checkpoints="run", data="rows.jsonl", proj_dim=64)
    series(out="train")
    edit("run/checkpoint-2/config.json", "hidden_act", "gelu")
    with pytest.raises(GradattrError, match="hidden_act"):
        series(out="train")
    with pytest.raises(GradattrError, match="hidden_act"):
        gradattr.score("train", series(out="target"))


def test_a_store_without_a_probe_resumes_unless_there_are_hooks(monkeypatch):
    def as_released(header):
        content = asdict(header)
        del content["checkpoints"][0]["probe"]
        return content

    model = tiny_model()
    with monkeypatch.context() as patch:
        patch.setattr("gradattr.store.shard_folder.header_to_json", as_released)
        collect("s", model, token_rows(3))
    assert collect("s", model, token_rows(3)).header.checkpoints[0].probe is None
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + 0.1)
    with pytest.raises(GradattrError, match="probe"):
        collect("s", model, token_rows(3))


@pytest.mark.parametrize("out", ["s", "s.npy"])
@pytest.mark.parametrize("stopped", [0, 1], ids=["first run", "replacement"])
def test_overwrite_does_not_resume_rows_of_another_loss(monkeypatch, out, stopped):
    run = partial(collect, model=tiny_model(), data=token_rows(5))
    if stopped:
        run(out, loss_fn=partial(scaled_loss, scale=3.0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_once(patch, after=3)
        run(out, loss_fn=partial(scaled_loss, scale=2.0), overwrite=True)
    got = run(out, loss_fn=partial(scaled_loss, scale=1.0), overwrite=True)
    assert np.allclose(got, run("plain"), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("after", [10, 12, None], ids=["fitted", "begun", "finished"])
def test_a_fit_for_another_loss_is_not_kept(monkeypatch, after):
    run = partial(collect, model=tiny_model(), data=token_rows(5), transform="ekfac", params="layers.1.mlp")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_once(patch, after)
        run("s", loss_fn=partial(scaled_loss, scale=100.0))
        raise KeyboardInterrupt
    loss_fn = partial(scaled_loss, scale=1.0)
    assert np.allclose(run("s", loss_fn=loss_fn, overwrite=True), run("fresh", loss_fn=loss_fn), rtol=1e-2, atol=1e-3)


def test_a_random_loss_resumes():
    def noisy(model, batch):
        return (model(**batch).logits * torch.randn(1, 1, 259)).sum()

    torch.manual_seed(0)
    run = partial(collect, "s", tiny_model(), token_rows(3), loss_fn=noisy)
    assert np.array_equal(run(), run())


def test_added_tokens_may_differ_unless_their_ids_do(capsys):
    model = tiny_model(vocab_size=300)
    for out, added in {"a": ["<x>"], "ab": ["<x>", "<y>"], "ba": ["<y>", "<x>"]}.items():
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(added)
        collect(out, model, tokenizer=tokenizer)
    capsys.readouterr()
    gradattr.score("a", "ab")
    assert "chat template" in capsys.readouterr().err
    with pytest.raises(GradattrError, match="<x>.*259.*260"):
        gradattr.score("a", "ba")


@pytest.mark.parametrize(
    ("options", "said"),
    [({}, ""), ({"tokenizer": tiny_tokenizer(CHATML + " ")}, "template"), ({"chat_format": "plain"}, "--chat-format")],
)
def test_another_template_is_mentioned(capsys, options, said):
    save_tiny("model")
    stores = collect("train"), collect("target", **options)
    capsys.readouterr()
    gradattr.score(*stores)
    error = capsys.readouterr().err
    assert said in error and bool(error) == bool(said)


def test_exact_scores_follow_the_config():
    save_tiny("model")
    collect("train", target="rows.jsonl", target_out="target")
    exact = partial(gradattr.score, "rows.jsonl", "rows.jsonl", exact=True, model="model")
    old = np.array(exact(out="scores.npy"))
    edit("model/config.json", "hidden_act", "gelu")
    new = np.array(exact(out="scores.npy"))
    assert np.allclose(new, exact(), atol=1e-6) and not np.allclose(new, old, atol=1e-4)
    for use in (partial(gradattr.score, "train", "target", exact=True), partial(gradattr.session, "train")):
        with pytest.raises(GradattrError, match="hidden_act.*silu.*gelu"):
            use()


def test_a_session_notices_a_hook():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    with gradattr.session(collect("train", model, tokenizer=tokenizer), model=model, tokenizer=tokenizer) as session:
        ask = partial(session.score, prompt="Say a.", reply="a")
        before = np.array(ask())
        hook = model.model.norm.register_forward_hook(lambda module, inputs, output: output + 0.1)
        with hook, pytest.raises(GradattrError, match="hooks.*1 on model.norm"):
            ask()
        assert np.allclose(ask(), before, atol=1e-5)


TRAINING_CHANGES = {
    "weights": lambda: save_tiny("model", seed=1),
    "attention_dropout in config.json": lambda: edit("model/config.json", "attention_dropout", 0.5),
    "rope_parameters in config.json": lambda: edit("model/config.json", "rope_parameters.rope_theta", 5.0),
    "adapter's weights": lambda: save_adapter(1),
    "lora_alpha in adapter_config.json": lambda: edit("adapter/adapter_config.json", "lora_alpha", 3),
}


def test_train_sees_new_content_at_the_same_path():
    save_tiny("model")
    save_adapter(0)
    train = partial(gradattr.train, model="model", adapter="adapter", data="rows.jsonl", steps=1, out="run")
    checkpoints = train()
    for name in ("model", "adapter"):
        shutil.copytree(name, f"kept/{name}")
    for what, change in TRAINING_CHANGES.items():
        change()
        with pytest.raises(GradattrError, match=what.split()[0].removesuffix("'s")):
            train()
        shutil.copytree("kept", ".", dirs_exist_ok=True)
    edit("model/config.json", "use_cache", False)
    edit("model/config.json", "notes", "the same model")
    assert train() == checkpoints


def test_evaluate_sees_an_edited_config():
    save_tiny("model")
    options = {
        "model": "model",
        "data": "rows.jsonl",
        "target": "rows.jsonl",
        "epochs": 1,
        "runs": 4,
        "out": "truth",
    }
    gradattr.evaluate("lds", **options)
    edit("model/config.json", "hidden_act", "gelu")
    with pytest.raises(GradattrError, match="hidden_act"):
        gradattr.evaluate("lds", **options)


def steered(model, strength):
    """A hook that acts only on token 5."""

    def hook(_, inputs, output):
        shift = strength[0] * torch.linspace(0, 1, output.shape[-1])
        return output + (inputs[0] == 5)[..., None] * shift.to(output)

    return model.model.embed_tokens.register_forward_hook(hook)


def test_exact_scores_follow_a_hook_on_one_token():
    model, rows, strength = tiny_model(), [*of_length(6), *of_length(9)], [1.0]
    exact = partial(gradattr.score, rows, rows, exact=True, model=model, metric="dot")
    collect("train", model, rows)
    results = [np.array(exact(out="scores.npy"))]
    steered(model, strength)
    for strength[0] in (1.0, 3.0):
        results.append(np.array(exact(out="scores.npy")))
        assert np.allclose(results[-1], exact()) and not np.allclose(results[-1], results[-2], rtol=0.01)
    target = collect("target", model, rows)
    for use in (partial(gradattr.score, "train", target), lambda: gradattr.session("train", model).score(rows)):
        with pytest.raises(GradattrError, match="hooks"):
            use()


def test_exact_scores_follow_the_padding_token():
    save_tiny("model")
    exact = partial(gradattr.score, of_length(6), of_length(9), exact=True, model="model", metric="dot")
    old = np.array(exact(out="scores.npy"))
    edit("model/config.json", "pad_token_id", 5)
    assert np.allclose(new := exact(out="scores.npy"), exact()) and not np.allclose(new, old, rtol=0.001)


def test_a_change_to_the_later_positions_alone_is_seen():
    model, strength = tiny_model(), [0]

    def steer(_, inputs, output):
        return output + strength[0] * (torch.arange(output.shape[1]) >= 36)[:, None]

    model.model.layers[0].mlp.register_forward_hook(steer)
    collect("train", model, of_length(50))
    strength[0] = 1
    with pytest.raises(GradattrError, match="probe"):
        collect("target", model, of_length(50), like="train")


def test_a_config_with_its_own_code_may_read_any_setting():
    class OwnConfig(transformers.LlamaConfig):
        pass

    model = tiny_model()
    model.config.__class__ = OwnConfig
    for name in ("silu", "tanh"):
        model.config.custom_activation = name
        model.model.layers[0].mlp.act_fn = transformers.activations.ACT2FN[name]
        collect(name, model, of_length(9))
    with pytest.raises(GradattrError, match="custom_activation.*tanh"):
        gradattr.score("silu", "tanh")


def steer_all(model, strength):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.01 * strength[0])


def scale_gradient(model, strength):
    model.lm_head.register_full_backward_pre_hook(lambda _, gradients: (strength[0] * gradients[0],))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("add_hook", [steer_all, steered, scale_gradient])
def test_a_hook_that_grows_by_3_percent_is_refused_in_every_precision(dtype, add_hook):
    model, rows, strength = tiny_model().to(dtype), [*of_length(6), *of_length(9), *of_length(30)], [1.0]
    add_hook(model, strength)
    store = collect("s", model, rows[:2])
    with gradattr.session(store, model) as session:
        session.score(rows)
        assert len(collect("s", model, rows, batch_size=1)) == 3
        assert len(collect("s", model, rows, batch_size=3)) == 3
        strength[0] = 1.03
        for use in (
            lambda: collect("s", model, rows),
            lambda: session.score(rows),
            lambda: gradattr.session("s", model),
            lambda: gradattr.score("s", collect("target", model, rows)),
        ):
            with pytest.raises(GradattrError, match="probe"):
                use()


@pytest.mark.parametrize("named", [False, True])
def test_a_small_change_of_the_loss_fn_is_refused_in_half_precision(named):
    save_tiny("model")
    model = "model" if named else tiny_model().to(torch.bfloat16)
    run = partial(collect, "s", model, token_rows(4), dtype="bfloat16")
    for _ in range(2):
        run(loss_fn=partial(scaled_loss, scale=1.0))
    with pytest.raises(GradattrError, match="probe"):
        run(loss_fn=partial(scaled_loss, scale=1.01))


def test_a_change_that_only_the_longest_row_reaches_is_refused():
    model, rows = tiny_model("mistral", sliding_window=200).to(torch.bfloat16), [*of_length(6), *of_length(150)]
    run = model.model.norm.forward
    collect("s", model, rows)
    model.model.norm.forward = lambda x: run(x) * (1 + (torch.arange(x.shape[1]) > 140))[:, None]
    with pytest.raises(GradattrError, match="probe"):
        collect("s", model, rows)


@pytest.mark.parametrize("from_scratch", [False, True])
def test_the_initializer_matters_only_from_scratch(from_scratch):
    save_tiny("model")
    train = partial(gradattr.train, model="model", data="rows.jsonl", steps=1, out="run", from_scratch=from_scratch)
    train()
    edit("model/config.json", "initializer_range", 0.7)
    with pytest.raises(GradattrError, match="initializer_range.* to 0.7") if from_scratch else nullcontext():
        assert train() == [Path("run/checkpoint-1")]


def without_a_tensor(path):
    save_file({key: value.clone() for key, value in sorted(load_file(path).items())[1:]}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("params", "name", "change"),
    [
        ("lora", "adapter_model.safetensors", without_a_tensor),
        ("lora", "adapter_model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:300])),
        ("lora", "adapter_model.safetensors", Path.unlink),
        ("full", "config.json", lambda path: edit(path, "rms_norm_eps", 0.5)),
    ],
)
def test_train_resumes_from_no_altered_checkpoint(params, name, change):
    save_tiny("model")
    train = partial(gradattr.train, model="model", data="rows.jsonl", steps=2, save_every=1, params=params, out="run")
    first, last = train()
    shutil.rmtree(last)
    change(first / name)
    with pytest.raises(GradattrError, match=name):
        train()


def test_a_rerun_sees_an_edited_config_of_the_reference():
    save_tiny("model")
    save_tiny("before", seed=1)
    collect = partial(gradattr.collect, "model", ROWS, objective="drift", reference="before", proj_dim=16, out="drift")
    first = np.asarray(collect())
    assert np.array_equal(collect(), first)
    edit("before/config.json", "hidden_act", "gelu")
    with pytest.raises(GradattrError, match="reference.*hidden_act"):
        collect()
    assert np.array_equal(collect(overwrite=True), collect(out="fresh"))
    assert not np.array_equal(collect(), first)
