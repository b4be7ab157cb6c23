import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline.api import score
from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.scoring.candidates import evaluation_set, feasibility
from pipeline.utils.errors import PipelineError
from pipeline.workflows.evaluator import Evaluator, Protocol


def test_candidates_of_each_world(project):
    manifest = Run.open(project.train("zero-shot")).dataset.manifest
    trials = [
        evaluation_set(manifest, *how)
        for how in (("closed", "val"), ("closed", "test"), ("real", "test"), ("open", "test"))
    ]
    assert [(len(t.rows), len(t.labels), t.seen.sum()) for t in trials] == [
        (22, 9, 8),
        (28, 10, 8),
        (34, 11, 8),
        (28, 12, 8),
    ]


def test_the_feasibility_filter_is_chosen_on_validation(project):
    run, cache = Run.open(project.train("hdaoe")), Cache(project.cache)
    evaluator = Evaluator(run, cache, Protocol(world="open", feasibility=True))
    photos, tried = evaluator.options("val")
    scores = evaluator.scorer(photos).matrix(evaluator.source(photos.rows))
    table = feasibility(*(v.cpu().numpy() for v in evaluator.model.method.word_vectors()), photos.words[photos.seen])
    order = sorted(np.flatnonzero(~photos.seen), key=lambda column: -table[tuple(photos.words[column])])
    aucs = []
    for count, top_candidates in enumerate(tried, 1):
        allowed = np.where(photos.seen | np.isin(range(12), order[:count]), scores, -np.inf)
        np.testing.assert_array_equal(top_candidates.unseen_choice, np.where(photos.seen, -np.inf, allowed).argmax(1))
        aucs.append(score(allowed, photos.truth, photos.words, photos.seen)["auc"])
    assert len(tried) == 4 and evaluator.metrics("val")["auc"] == pytest.approx(max(aucs))
    chosen = max(index for index, auc in enumerate(aucs) if auc == max(aucs))
    assert evaluator.top_candidates("test")[1] is evaluator.options("test")[1][chosen]


def test_extra_knowledge_is_asked_for_and_marked(project, cli):
    line = ["evaluate", "--run", project.train("best"), "--cache", project.cache, "--world", "real", "--json"]
    plain = cli(*line)
    for flag in ("names", "transductive"):
        marked = cli(*line, f"--{flag}")
        assert marked.pop(flag) is True and marked.keys() == plain.keys()
    detailed = cli(*line, "--detailed")
    assert detailed["intervals"]["auc"][0] <= plain["auc"] <= detailed["intervals"]["auc"][1]
    assert 0 <= detailed["ece"] <= 100 and 0 <= detailed["hm_fixed"] <= 100


def test_a_damaged_or_newer_run_is_refused(project):
    run = shutil.copytree(project.train("fusion"), Path("run"))
    weights = run / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(PipelineError, match="damaged"):
        project.evaluate(run)
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(PipelineError, match="format version 99"):
        project.evaluate(run)
