"""The only private names that these tests import. When code moves, only this module follows it.

A trial is plain data here, in the form that run.json stores.
"""

import json

import msgspec

from pertoken import store
from pertoken.measure.trial import new_run
from pertoken.progress import ProgressListener
from pertoken.quality import stored
from pertoken.records.quality import StoredCheck
from pertoken.records.run import EngineFacts
from pertoken.spec.trial import Trial
from pertoken.study.host_pool import HostPool
from pertoken.study.reader import read_study
from pertoken.study.stored_runs import whole_run


def trials(study_file):
    """The trials of a study whose hosts are remote and declare their GPUs, without searches.

    A load that is now steady by default is given as the whole run that the release stored for it.
    """
    with HostPool(read_study(study_file), ProgressListener()) as pool:
        pool.preview()
    return [
        json.loads(msgspec.json.encode(new_run(whole_run(trial), EngineFacts()).trial))
        for host in pool.hosts
        for assignment in host.assignments
        for trial in assignment.trials
    ]


def run_id(trial):
    return store.run_id(msgspec.json.decode(json.dumps(trial), type=Trial))


def read_back(file):
    """The records that pertoken reads from a stored file, as plain data."""
    folder, kinds = store.RunFolder(file.parent), {v: k for k, v in store.LINE_FILES.items()}
    if file.name in kinds:
        records = [*folder.lines(kinds[file.name])]
    elif file.name == store.RUN_FILE:
        records = [folder.read()]
    elif file.name == store.REPORT_SETTINGS_FILE:
        records = [store.read_report_settings(file.parent)]
    else:
        records = [stored.read(file, StoredCheck)]
    return json.loads(msgspec.json.encode(records))
