import pytest
import torch

from pipeline.config import Schedule, merge
from pipeline.features.cache import Cache
from pipeline.methods import loop, steps
from pipeline.methods.base import TrainingData
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.methods.scorer import Scorer
from pipeline.methods.settings import FusionSettings, PromptSettings
from pipeline.model.run import Run
from pipeline.workflows.train import Trainer


def fitted(project, stage, checkpoint, schedule, validate=None, settings=None):
    trainer = Trainer.of(Cache(project.cache), project.runs, settings or {})
    method, examples = trainer.build(stage), trainer.examples(trainer.manifest.rows("train"))
    method.start()
    if stage == "fusion":
        method.prompts.fix()
    before, partners = (
        {name: value.clone() for name, value in method.state_dict().items()},
        getattr(method, "partners", None),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "validate", lambda *_: validate())
        data = TrainingData(examples, examples.subset([0]) if validate else None, checkpoint)
        progress = loop.descend(method, method.loss, data, schedule, partners)
    return method, before, examples.source, progress


def test_at_the_papers_learning_rate_every_gate_moves_and_every_view_counts(project, tmp_path):
    # Whole batches, so that a gate's steps do not cancel by chance.
    method, before, source, _ = fitted(project, "joint", tmp_path / "c", Schedule(epochs=5, batch_size=32))
    assert [name for name, value in method.named_parameters() if torch.equal(value, before[name])] == []
    assert (method.debias.gates - 0.1).abs().min() > 3e-4
    scorer, features = Scorer(method, method.context.vocabulary.labels), next(source.stream(method.reads, 8))
    assert len(features) == 4
    for spec in features:
        assert (scorer(features) - scorer(features | {spec: features[spec].roll(3, 0)})).abs().max() > 1e-6


@pytest.mark.parametrize(("average_epochs", "used"), [(0, 0), (0.3, 0.3), (0.5, 0.4)])
def test_the_steps_are_those_of_torchs_adam_and_their_average_is_kept(project, average_epochs, used):
    schedule = Schedule(epochs=2, batch_size=16, lr=0.01, weight_decay=0.1, average_epochs=average_epochs)
    method, before, source, _ = fitted(project, "fusion", None, schedule)
    ours = {name: value.clone() for name, value in method.state_dict().items()}
    trainer = Trainer.of(Cache(project.cache), project.runs, {})
    truth = trainer.examples(trainer.manifest.rows("train")).truth(trainer.manifest.vocabulary.seen)
    method.load_state_dict(before)
    optimizer = torch.optim.Adam(method.parameters(), 0.01, weight_decay=0.1, fused=True)
    batches = [rows for epoch in range(2) for rows in loop.plan_epoch(truth, 16, 0, epoch, None)]
    span, average = used * len(batches) / 2, dict(before)
    for rows, features in zip(batches, source.batches(method.reads, batches)):
        optimizer.zero_grad()
        with trainer.hardware.heads():
            loss = method.loss(features, method.context.numbers(truth[rows]))
        loss.backward()
        optimizer.step()
        average = {name: (span * average[name] + value) / (span + 1) for name, value in method.state_dict().items()}
    assert any(not torch.equal(ours[name], before[name]) for name in ours)
    torch.testing.assert_close(ours, average, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("epochs", [1, 2, 10])
def test_a_short_run_is_not_averaged_back_to_the_untrained_weights(project, monkeypatch, epochs):
    def go_to_one(optimizer, gradients):
        for parameter in optimizer.parameters.values():
            parameter.data.fill_(1)

    monkeypatch.setattr(steps.Adam, "step", go_to_one)
    method, before, *_ = fitted(project, "fusion", None, FusionSettings(epochs=epochs, batch_size=2))
    assert not before["fusion.attention.out.weight"].any()
    assert 0.98 < method.fusion.attention.out.weight.min() < 1


def test_training_stops_once_validation_has_stopped_improving(project):
    results, schedule = iter([10, 30, 20, 25, 99]), Schedule(epochs=9, batch_size=1, patience=2)
    *_, progress = fitted(project, "fusion", None, schedule, lambda: {"auc": next(results)})
    assert (progress.best_epoch, len(progress.history)) == (1, 4)


def test_the_best_epoch_on_validation_is_kept(project, tmp_path):
    results = iter([10, 30, 20, 5])
    best, _, _, progress = fitted(project, "fusion", tmp_path / "a", Schedule(epochs=3), lambda: {"auc": next(results)})
    after_one, *_ = fitted(project, "fusion", tmp_path / "b", Schedule(epochs=1))
    assert progress.best_epoch == 1
    torch.testing.assert_close(best.state_dict(), after_one.state_dict())


@pytest.mark.parametrize(("with_partners", "expected"), [(30.1, "object"), (30, "none"), (29.9, "none")])
def test_hdaoe_keeps_partners_only_if_they_validate_better(project, tmp_path, monkeypatch, with_partners, expected):
    def trained(pairing, *figures):
        results = iter(figures)
        monkeypatch.setattr(loop, "validate", lambda *_: {"auc": next(results)})
        settings = {"compute.device": "cpu", "hdaoe": {"epochs": 1, "pairing": pairing}}
        return Run.open(project.train("hdaoe", settings, runs=tmp_path)).tensors("method")

    torch.testing.assert_close(trained("auto", 0, 30, 0, with_partners), trained(expected, 0, 1), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("photos", "epochs", "every"), [(50, 400, 20), (1024, 400, 20), (1025, 200, 10), (22_998, 18, 1)]
)
def test_prompts_through_the_tower_get_400_steps_however_few_the_photos(photos, epochs, every):
    schedule = PromptSettings().schedule(through_tower=True, photos=photos)
    assert (schedule.epochs, schedule.validate_every, schedule.patience) == (epochs, every, 3)
    assert schedule.average_epochs == epochs / 20


@pytest.mark.parametrize("through_tower", [True, False])
def test_what_is_set_for_the_prompts_is_kept_even_if_it_is_zero(through_tower):
    own = {"epochs": 0, "lr": 0, "average_epochs": 0, "batch_size": 7, "validate_every": 2, "patience": None}
    assert PromptSettings(**own).schedule(through_tower, photos=100).model_dump(include=set(own)) == own


@pytest.mark.parametrize(("stage", "given", "lr"), [("coop", None, 1e-2), ("csp", None, 2e-3), ("csp", 0.5, 0.5)])
def test_csp_learns_its_words_at_a_lower_rate_than_coop_its_prefix(project, tmp_path, monkeypatch, stage, given, lr):
    rates = []
    monkeypatch.setattr(steps.Adam, "step", lambda optimizer, _: rates.append(optimizer.rate.item()))
    project.train(stage, {"prompts": {"epochs": 1, "lr": given}}, runs=tmp_path)
    assert rates == pytest.approx([lr])


def test_hdaoe_trains_once_if_a_partner_would_not_be_used(project, tmp_path, monkeypatch):
    validations = []
    monkeypatch.setattr(loop, "validate", lambda *_: validations.append(1) or {"auc": 0})
    project.train("hdaoe", {"hdaoe": {"epochs": 1, "partner": False}}, runs=tmp_path)
    assert len(validations) == 2


def test_an_interruption_in_mid_epoch_changes_nothing(project, tmp_path, monkeypatch):
    schedule, cpu = (
        Schedule(epochs=3, batch_size=5, lr=1e-3, decay_every=1, average_epochs=1),
        {"compute.device": "cpu"},
    )
    whole, *_ = fitted(project, "hdaoe", tmp_path / "a", schedule, settings=cpu)
    saves, save = iter(range(10)), loop.write_bytes

    def save_then_die(*arguments):
        save(*arguments)
        if next(saves) == 9:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_EVERY", 0)
        patch.setattr(loop, "write_bytes", save_then_die)
        fitted(project, "hdaoe", tmp_path / "b", schedule, settings=cpu)
    resumed, *_ = fitted(project, "hdaoe", tmp_path / "b", schedule, settings=cpu)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("resident_gb", "passes"), [(1, 1), (0, 2)])
def test_debias_learns_from_the_fusions_output_what_it_learns_through_the_fusion(project, resident_gb, passes):
    settings = {"compute.resident_gb": resident_gb, "debias": {"epochs": 2, "batch_size": 8, "lr": 1e-3}}
    trainer = Trainer.of(Cache(project.cache), project.runs, merge(settings))
    data = TrainingData(trainer.examples(trainer.manifest.rows("train")), None)
    apart, through, fused = trainer.build("debias"), trainer.build("debias"), []
    apart.start()
    apart.prompts.fix()
    torch.nn.init.normal_(apart.fusion.attention.out.weight, std=0.3)
    through.load_state_dict(apart.state_dict())
    apart.fusion.register_forward_hook(lambda module, inputs, output: fused.append(len(output[0])))
    ours, plain = apart.fit(data), SalientFusion.fit(through, data)
    assert [epoch["loss"] for epoch in ours.history[1:]] == pytest.approx(
        [epoch["loss"] for epoch in plain.history[1:]], rel=1e-3
    )
    assert apart.debias.attention.out.weight.abs().max() > 2e-3
    torch.testing.assert_close(
        apart.debias.attention.out.weight, through.debias.attention.out.weight, atol=5e-4, rtol=0
    )
    assert sorted(fused)[:2] == [1, 3], "One photo tells how large the output is, and three check the scores' shape."
    assert sum(fused) == 4 + passes * len(data.train.source)
