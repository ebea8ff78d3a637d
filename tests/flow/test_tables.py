"""A format, task or gate that one table lacks must not be treated as some other one."""

from typing import get_args

import pytest

from modelkiln.destinations import hub_card, hub_layout
from modelkiln.formats import BACKENDS, INSPECTORS, RUNTIMES
from modelkiln.gates.table import GATES
from modelkiln.recipe.formats import TARGET_RULES
from modelkiln.recipe.keys import OptionalGate
from modelkiln.repository.card import FORMAT_TITLES
from modelkiln_serve import engines
from modelkiln_serve.configs.repository import READERS
from modelkiln_serve.engines.footprint import FOOTPRINTS
from modelkiln_serve.model.files import FACT_READERS
from modelkiln_serve.model.settings import Format, Task
from modelkiln_serve.model.task import TASKS

BY_FORMAT = [BACKENDS, INSPECTORS, RUNTIMES, TARGET_RULES, FORMAT_TITLES, FOOTPRINTS, FACT_READERS]
BY_FORMAT += [READERS, engines._RUNTIMES, hub_layout._LAYOUTS, hub_card._COMMANDS]


@pytest.mark.parametrize("table", BY_FORMAT)
def test_every_format_is_in_every_table(table):
    assert set(table) == set(get_args(Format))


def test_every_task_is_in_its_table():
    assert set(TASKS) == set(get_args(Task))


def test_every_gate_can_be_named_in_a_recipe_and_is_in_the_manual(pytestconfig):
    assert set(GATES) == {*get_args(OptionalGate), "smoke"}
    manual = (pytestconfig.rootpath / "docs/gates.md").read_text()
    assert [name for name in GATES if f"| [`{name}`](" not in manual] == []
