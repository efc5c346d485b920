"""What Flower runs at a real site: chapter 6's ClientApp, with errors that name no file.

Flower starts a new process for each message, so what is heavy is imported only where it is needed.
"""

import json
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

import eyelib
from eyelib.deployment.node import SITE, SPOKEN, STOPPED
from eyelib.deployment.site import Site
from eyelib.deployment.study import Study
from eyelib.errors import EyelibError, Refusal
from eyelib.storage import digest


def site_app(place_of: Callable[[Context], dict[str, Any]]) -> ClientApp:
    """`place_of` gives a site's `folder`, its `data`, its `device` and any cap on `epsilon`."""

    def answer(message: Message, context: Context) -> Message:
        try:
            return _answer(message, context, place_of(context))
        except Refusal as error:
            reason, detail = str(error), error.detail
        except Exception as error:  # its text may name a file or a patient, so it stays here
            reason = f"{type(error).__name__}, which that site's own terminal explains"
            detail = str(error) if isinstance(error, EyelibError) else traceback.format_exc()
        for line in f"{STOPPED}: {reason}. {detail}".splitlines():
            print(SPOKEN + line, flush=True)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    app = ClientApp()
    for register in (app.query(), app.train(), app.evaluate()):
        register(answer)
    return app


def _answer(message: Message, context: Context, place: dict[str, Any]) -> Message:
    config: Any = message.content["config"]
    if config["version"] != eyelib.__version__:
        raise Refusal(f"it has eyelib {eyelib.__version__}, and the study {config['version']}")
    study, nodes = Study.model_validate_json(config["study"]), list(config["nodes"])
    settings = study.settings_of(len(nodes)).but(device=place["device"])
    if (most := place.get("epsilon")) and not 0 < (settings.epsilon or 0) <= most:
        raise Refusal(f"it takes part only with an `epsilon` of {most:g} or less")
    site = Site(Path(place["folder"]), Path(place["data"]), study, settings)
    if config["stage"] != "hello":
        from eyelib.deployment.site_work import work

        return work(site, nodes.index(str(context.node_id)) + 1, message, context)
    counts = {part: len(site.rows(part)) for part in ("train", "validation", "test")}
    promise = "no differential privacy"
    if settings.epsilon:
        promise = f"epsilon {settings.epsilon:g} at delta {settings.delta:g} for each run"
    print(f"{SPOKEN}Training on {counts['train']:,} images, with {promise}.", flush=True)
    about = ConfigRecord()
    if not settings.epsilon:
        about.update(counts, fingerprint=digest(site.manifest.fingerprint))
    return Message(RecordDict({"about": about}), reply_to=message)


app = site_app(lambda context: json.loads(os.environ[SITE]))
