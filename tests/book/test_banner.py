from eyelib.book import banner
from eyelib.book.chapter import start


def test_the_banner_names_what_would_flatter_a_score(draw, capsys):
    root = draw(*(f"common/{n}.png" for n in range(30)), *(f"rare/{n}.png" for n in range(3)))
    for fold in range(5):
        start({"dataset": root, "size": "smoke", "split_by": "image", "fold": fold})
    banners = capsys.readouterr().out
    assert banners.count("No patient ids") == banners.count("A split by image leaks") == 5
    assert banners.count("The test part has no rare") == 2


def test_the_banner_gives_the_version_of_the_code_that_runs(phantom, smoke, capsys, monkeypatch):
    monkeypatch.setattr(banner, "__version__", "9.8.7")  # which no installed metadata has
    banner.print_banner(phantom, smoke)
    assert "eyelib 9.8.7, torch" in capsys.readouterr().out
