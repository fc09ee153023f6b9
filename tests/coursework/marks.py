from pathlib import Path

from tracer import check

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSROOM = {"config": "classroom", "batch": 1, "src_len": 2, "tgt_len": 4}
SCORES = "shapes.decoder.layers.0.cross_attention.scores"


def result(name, answer, sheet=CLASSROOM, **settings):
    section, _, key = name.partition(".")
    (only,) = check({**sheet, **settings, section: {key: answer}}).results
    return only


def verdict(name, answer, sheet=CLASSROOM, **settings):
    """ "pass", or the kind of failure, which is None if no slip fits."""
    found = result(name, answer, sheet, **settings)
    return "pass" if found.status == "pass" else found.kind
