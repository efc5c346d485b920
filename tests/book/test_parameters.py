import pytest

from eyelib.book.chapter import start
from eyelib.errors import EyelibError
from eyelib.experiments.settings import Settings
from eyelib.experiments.two_view_settings import TwoViewSettings

DECLARED = 'dataset = "phantom"\nsize = "smoke"\nrounds = None\n'


def notebook(*cells):
    """The `globals()` of a kernel that has run these cells."""
    namespace = {"In": ["", "not python at all", *cells]}
    for cell in cells:
        exec(cell, namespace)
    return namespace


@pytest.mark.parametrize(("kind", "real"), [(Settings, "octdl"), (TwoViewSettings, "deepdrid")])
def test_every_setting_can_be_given(kind, real):
    _, wanted = start(notebook(DECLARED), real)
    wanted = wanted.but(weight_decay=0.3, seed=4, fold=2).model_dump(exclude={"size"})
    assert set(wanted) == set(kind.model_fields) - {"size"}
    injected = "# Parameters\n" + "\n".join(f"{name} = {value!r}" for name, value in wanted.items())
    _, settings = start(notebook(DECLARED, injected), real, shows=["particles", "iterations"])
    assert settings.model_dump(exclude={"size"}) == wanted


def test_the_readers_settings_beat_the_chapters_and_later_variables_are_not_settings():
    cells = DECLARED + "alpha = 0.5\nimages_per_epoch = None", "rank = 2\nloss = 0.7"
    _, settings = start(notebook(*cells), alpha=1, federated=False)
    assert (settings.alpha, settings.federated, settings.rank) == (0.5, False, 8)
    assert (settings.rounds, settings.images_per_epoch) == (2, None)


def test_a_second_model_takes_its_own_settings():
    namespace = notebook(
        DECLARED + 'fundus_dataset = "phantom"\nfundus_run = None\nfundus_rounds = 5\nseed = 3'
    )
    first, second = start(namespace)[1], start(namespace, "idrid", prefix="fundus_")[1]
    assert (first.rounds, second.rounds, first.seed, second.seed) == (2, 5, 3, 3)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([DECLARED + "rnak = 4"], "Did you mean 'rank'"),
        ([DECLARED, "# Parameters\nrun = 'folder'"], "no parameter `run`"),
        ([DECLARED, "# Parameters\nvariant = 'm1'"], "no parameter `variant`"),
        ([DECLARED + "clients = 3"], "`clients` has no effect unless `federated` is True"),
        ([DECLARED + "baseline = 'resnet'"], "no place for `baseline`"),
    ],
)
def test_a_parameter_that_would_do_nothing_is_refused(cells, message):
    with pytest.raises(EyelibError, match=message):
        start(notebook(*cells), without=["baseline"], federated=False)
