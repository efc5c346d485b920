from dataclasses import replace

import pytest
import torch

from eyelib import build_model, fit, load_dataset, load_run, open_run
from eyelib.errors import EyelibError


@pytest.fixture(scope="module")
def plain(smoke):
    return smoke.but(alpha=1, federated=False, rounds=1)


@pytest.fixture(scope="module")
def earlier(phantom, plain, tmp_path_factory):
    fit(phantom, plain, folder := tmp_path_factory.mktemp("earlier"))
    return folder


@pytest.fixture(scope="module")
def own(clinic):
    return replace(manifest := load_dataset(clinic), table=manifest.table.drop(columns="site"))


def test_both_papers_start_from_an_earlier_runs_weights(
    phantom, plain, eyes, smoke_two_view, tmp_path
):
    for manifest, settings in [(phantom, plain), (eyes, smoke_two_view)]:
        fit(manifest, settings, folder := tmp_path / manifest.name)
        still = fit(manifest, settings.but(init=folder, learning_rate=1e-12)).model.state_dict()
        weights = load_run(folder).weights()
        torch.testing.assert_close({name: still[name] for name in weights}, weights)


def test_other_classes_get_a_new_head(own, plain, earlier):
    model = fit(own, plain.but(init=earlier, learning_rate=1e-12, split_seed=0)).model
    assert model.heads.class_head.weight.shape[0] == 3
    torch.testing.assert_close(
        model.scales[1].kernel, load_run(earlier).weights()["scales.1.kernel"]
    )


def test_another_fold_is_refused_by_folder_or_by_model(phantom, plain, earlier):
    with pytest.raises(EyelibError, match=r"`init` .* would leak"):
        fit(phantom, plain.but(init=earlier, fold=1))
    with pytest.raises(EyelibError, match="`model` had .* would leak"):
        fit(phantom, plain.but(fold=1), model=open_run(earlier, phantom).model)
    model = build_model(phantom, plain)
    model.encoder = fit(phantom, plain).model.encoder.requires_grad_(False)
    with pytest.raises(EyelibError, match="`model` had .* would leak"):
        fit(phantom, plain.but(fold=1), model=model)


def test_other_images_of_the_same_patients_are_refused(own, plain, tmp_path):
    first = ~own.table["patient"].duplicated()
    fit(replace(own, table=own.table[first]), plain, tmp_path)
    with pytest.raises(EyelibError, match="would leak"):
        fit(replace(own, table=own.table[~first]), plain.but(init=tmp_path, fold=1))


def test_a_leak_is_followed_through_a_run_on_other_data(phantom, own, plain, earlier, tmp_path):
    fit(own, plain.but(init=earlier), tmp_path)
    with pytest.raises(EyelibError, match="would leak"):
        fit(phantom, plain.but(init=tmp_path, fold=1))


@pytest.mark.parametrize(
    ("change", "message"), [({"rank": 2}, "in another shape"), ({"seed": 1}, "on the trunk")]
)
def test_another_network_is_refused(phantom, plain, earlier, change, message):
    with pytest.raises(EyelibError, match=message):
        fit(phantom, plain.but(init=earlier, **change))
