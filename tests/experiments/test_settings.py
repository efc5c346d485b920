import pytest
import torch

from eyelib.devices import pick_device, pick_precision
from eyelib.errors import EyelibError
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view_settings import TwoViewSettings


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("freeze_a", "false", False),
        ("freeze_a", "true", True),
        ("learning_rate", "1e-4", 1e-4),
        ("patch_sizes", "[16, 32]", (16, 32)),
        ("patch_sizes", 16, (16,)),
        ("targets", "query,value", ("query", "value")),
    ],
)
def test_text_from_papermill_means_what_was_typed(name, typed, meant):
    assert getattr(settings_for("quick", **{name: typed}), name) == meant


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": "quik"}, "Did you mean 'quick'"),
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"rounds": "many"}, "`rounds` can't be 'many'"),
        ({"rounds": 2.5}, "`rounds` can't be 2.5"),
        ({"rank": True}, "`rank` can't be True"),
        ({"fold": 5}, "`fold` can't be 5"),
        ({"learning_rate": "nan"}, "`learning_rate` can't be"),
        ({"partition": "skewed"}, "'iid' or 'dirichlet'"),
        ({"image_size": 100}, "multiple of each of `patch_sizes`"),
        ({"only_site": 1}, "needs `federated` off"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(EyelibError, match=message):
        settings_for(**changes)


def test_the_default_rate_follows_the_sites_and_a_given_one_stands():
    full = settings_for("full")
    varied = [{}, {"clients": 20}, {"clients": 2}, {"clients": 1}, {"federated": False}]
    assert [full.but(**v).peak_rate for v in varied] == [0.005, 0.005, 0.002, 0.001, 0.001]
    assert full.but(learning_rate=0.005).but(federated=False).peak_rate == 0.005


@pytest.mark.parametrize(("kind", "section"), [(Settings, 0), (TwoViewSettings, 1)])
def test_the_manual_gives_every_settings_true_default(repository, kind, section):
    page = (repository / "book/manual/parameters.md").read_text(encoding="utf-8")
    common, *papers = page.split("## Paper ")
    page = common + papers[section]
    for name, value in kind().model_dump(exclude={"size"}).items():
        shown = ",".join(map(str, value)) if isinstance(value, tuple) else value
        assert f"| `{name}` | `{shown}` |" in page


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_takes_the_best_device_present(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert pick_device("auto") == chosen
    assert pick_precision("auto", chosen) == ("float16" if cuda else "float32")


def test_a_cpu_uses_bfloat16_only_if_it_is_its_own(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert (pick_precision("auto", "cpu"), pick_precision("auto", "mps")) == ("bfloat16", "float32")


def test_a_named_device_is_never_swapped_for_another(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(EyelibError, match="`device` is 'cuda'"):
        pick_device("cuda")


def test_the_manual_gives_the_improved_recipes_true_defaults(repository):
    page = (repository / "book/manual/improved.md").read_text(encoding="utf-8")
    plain = settings_for("full", recipe="improved")
    kinds = [plain.for_kind(kind, False) for kind in ("oct", "other", "fundus", "boxes")]
    for name in set(type(plain).model_fields) - {"size", "recipe"}:
        values = [getattr(settings, name) for settings in kinds]
        shown = [",".join(map(str, v)) if isinstance(v, tuple) else v for v in values]
        if name in ("trunk", "ordinal", "views", "eyes"):
            assert f"`{name}`" in page
        elif name not in Settings.model_fields or values != [getattr(Settings(), name)] * 4:
            assert "| `{}` | `{}` | `{}` | `{}` | `{}` |".format(name, *shown) in page
