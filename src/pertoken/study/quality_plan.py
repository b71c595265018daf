"""Which deployment is a family's baseline, and which questions each deployment is asked."""

from typing import NamedTuple

from pertoken import engines, store, workloads
from pertoken.errors import ColumnsError, InputError
from pertoken.hosts.backends import BACKENDS
from pertoken.quality import harness
from pertoken.quality.check import Suite
from pertoken.quality.questions import own_texts, questions
from pertoken.records.node import Node
from pertoken.spec.deployment import Deployment
from pertoken.spec.quality import FEWEST_TEXTS, TASK_FILE, Quality
from pertoken.spec.study import Experiment, Study
from pertoken.spec.workload import Custom

_GPU_SAMPLES, _CPU_SAMPLES = 64, 8
# Raise this when the built-in questions change, so that a study asks them again.
_VERSION = 1


class QualityPlan(NamedTuple):
    settings: Quality
    # The family's first experiment with real weights.
    baseline: Experiment
    # Its deployment as it was settled for this host. None in the plan of any other experiment.
    settled_baseline: Deployment | None
    samples: int

    def is_baseline(self, deployment: Deployment) -> bool:
        key, settled = store.deployment_key, self.settled_baseline
        return settled is not None and key(deployment) == key(settled)

    def suite(self, *, twice: bool) -> Suite:
        settings = self.settings
        return Suite(
            questions=questions(self.samples, settings.seed, self._context, settings.prompts),
            twice=twice,
            lm_eval=settings.lm_eval,
            lm_eval_limit=settings.lm_eval_limit,
        )

    @property
    def suite_key(self) -> str:
        """It changes with the questions, but not with the tolerance or the study's folder."""
        settings = self.settings
        tasks = sorted(_hash(one) if one.endswith(TASK_FILE) else one for one in settings.lm_eval)
        prompts = settings.prompts and _hash(settings.prompts)
        built_in = [_VERSION, self.samples, settings.seed, self._context, prompts]
        return store.settings_hash([*built_in, tasks, settings.lm_eval_limit])

    @property
    def _context(self) -> int:
        """Only what the baseline was asked can be compared, so its longest workload decides."""
        kinds = (workloads.kind(one.workload) for one in self.baseline.scenarios)
        longest = max(kind.longest() or sum(kind.typical_lengths()) for kind in kinds)
        return min(longest, self.baseline.deployment.max_model_len or longest)


def plan_for(
    study: Study, experiment: Experiment, settled: Deployment, node: Node, *, has_gpus: bool
) -> QualityPlan | None:
    """None if its answers go unchecked. `settled` is the first of the experiment's layouts."""
    checked, family = _checked(study), experiment.deployment.family_key
    baseline = next((one for one in checked if one.deployment.family_key == family), None)
    if not (study.quality and baseline and engines.of(experiment.deployment).needs_weights):
        return None
    if study.quality.lm_eval and node.has_lm_eval is False:
        raise InputError(
            f"quality.lm_eval needs lm-eval, and {node.machine.hostname} lacks it; "
            f"{harness.INSTALL_HINT}, or put lm_eval on that host's PATH"
        )
    _check_prompts(study.quality)
    samples = study.quality.samples or (_GPU_SAMPLES if has_gpus else _CPU_SAMPLES)
    is_first = experiment.deployment == baseline.deployment
    return QualityPlan(study.quality, baseline, settled if is_first else None, samples)


def check_before_renting(study: Study) -> None:
    """A machine that does not exist yet gets lm-eval from this installation, or not at all."""
    if not (checked := _checked(study)) or not study.quality:
        return
    _check_prompts(study.quality)
    for name in dict.fromkeys(name for one in checked for name in one.hosts):
        host = study.hosts[name]
        unseen = (host.acquire or BACKENDS[host.kind].queued) and not host.python
        if study.quality.lm_eval and unseen and not harness.is_importable():
            raise InputError(f'quality.lm_eval needs lm-eval on "{name}"; {harness.INSTALL_HINT}')


def _checked(study: Study) -> list[Experiment]:
    """Random weights and the simulator have no answers to check."""
    return [one for one in study.experiments if engines.of(one.deployment).needs_weights]


def _check_prompts(settings: Quality) -> None:
    if not (path := settings.prompts):
        return
    try:
        workloads.kind(Custom(path=path)).check()
    except ColumnsError:
        # A workload can map its columns, but quality.prompts cannot.
        raise InputError(
            f'{path}: quality.prompts found no text in it; call the text "prompt"'
        ) from None
    if (count := len(own_texts(path, settings.seed, FEWEST_TEXTS))) < FEWEST_TEXTS:
        raise InputError(
            f"{path}: quality.prompts needs at least {FEWEST_TEXTS} different prompts, and this "
            f"file has {count}"
        )


def _hash(path: str) -> str:
    return str(workloads.kind(Custom(path=path)).file_hash)
