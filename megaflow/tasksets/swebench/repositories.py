"""How each Python repository of SWE-bench and SWE-Gym is installed and tested, from each version on."""

import re
from dataclasses import replace

from megaflow.schemas.errors import BadInput
from megaflow.tasksets.swebench.scripts import Commands

PIP = "python -m pip install"
EDITABLE = f"{PIP} -e ."
SERIAL = "pytest -n0 -rA"

ASTROPY = Commands(install=f"{EDITABLE}[test] --verbose", reader="pytest_v2")
DJANGO = Commands("./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1", reader="django")
LOCALE = ("export LANG=en_US.UTF-8", "export LANGUAGE=en_US:en", "export LC_ALL=en_US.UTF-8")
OLD_DJANGO = replace(DJANGO, install="python setup.py install", prepare=(*LOCALE, "export PYTHONIOENCODING=utf8"))
MATPLOTLIB = Commands(reader="matplotlib")
SEABORN = Commands("pytest --no-header -rA", reader="seaborn")
SYMPY = "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose"

SWE_BENCH = {
    "astropy/astropy": {
        "0": replace(ASTROPY, test="pytest -rA -vv -o console_output_style=classic --tb=no"),
        "3.0": ASTROPY,
    },
    "django/django": {
        "0": replace(OLD_DJANGO, prepare=()),
        "1.7": OLD_DJANGO,
        "1.9": replace(OLD_DJANGO, test="./tests/runtests.py --verbosity 2"),
        "1.10": OLD_DJANGO,
        "3.0": replace(DJANGO, prepare=("sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen", *LOCALE)),
        "4.0": DJANGO,
    },
    "marshmallow-code/marshmallow": {"0": Commands(install=f"{PIP} -e '.[dev]'")},
    "matplotlib/matplotlib": {
        "0": replace(MATPLOTLIB, install="python setup.py build; python setup.py install"),
        "3.0": MATPLOTLIB,
        "3.8": replace(MATPLOTLIB, install=f'{PIP} --no-build-isolation -e ".[dev]"'),
    },
    "mwaskom/seaborn": {"0": SEABORN, "0.12": replace(SEABORN, install=f"{EDITABLE}[dev]")},
    "pallets/flask": {"0": Commands()},
    "psf/requests": {"0": Commands(install=f"{PIP} .", reader="pytest_options")},
    "pvlib/pvlib-python": {"0": Commands(install=f"{EDITABLE}[all]")},
    "pydata/xarray": {"0": Commands()},
    "pydicom/pydicom": {"0": Commands(reader="pytest_options")},
    "pylint-dev/astroid": {"0": Commands()},
    "pylint-dev/pylint": {"0": Commands(reader="pytest_options")},
    "pytest-dev/pytest": {"0": Commands()},
    "pyvista/pyvista": {"0": Commands()},
    "scikit-learn/scikit-learn": {
        "0": Commands(install=f"{PIP} -v --no-use-pep517 --no-build-isolation -e .", reader="pytest_v2")
    },
    "sphinx-doc/sphinx": {"0": Commands("tox --current-env -epy39 -v --", f"{EDITABLE}[test]", reader="pytest_v2")},
    "sqlfluff/sqlfluff": {"0": Commands()},
    "sympy/sympy": {"0": Commands(SYMPY, reader="sympy")},
}

CONAN = Commands(
    SERIAL,
    "; ".join(f"{PIP} -r conans/requirements{part}.txt" for part in ("", "_server", "_dev")),
    ("export PYTHONPATH=${PYTHONPATH:-}:$(pwd)",),
)
OLD_CONAN = replace(
    CONAN, install=f"echo 'cython<3' > /tmp/constraint.txt; export PIP_CONSTRAINT=/tmp/constraint.txt; {CONAN.install}"
)
DVC = (
    f'{PIP} --upgrade pip wheel GitPython; {PIP} "cython<3.0.0" && {PIP} --no-build-isolation pyyaml==5.4.1; '
    f"{PIP} git+https://github.com/iterative/mock-ssh-server.git || true; {PIP} -r tests/requirements.txt || true; "
    f'{PIP} -r test-requirements.txt || true; {PIP} -e ".[tests,dev,all_remotes,all,testing]"'
)
MONAI = (
    r"sed -i '/^git+https:\/\/github.com\/Project-MONAI\//d' requirements-dev.txt; "
    f"{PIP} types-pkg-resources==0.1.3 pytest; pip install -r requirements-dev.txt; python setup.py develop"
)
HYDRA = Commands("pytest -rA --tb=long", "pip install -r requirements/dev.txt; pip install -e .")
OLD_HYDRA = (
    "sed -i 's|isort@git+git://github.com/timothycrosley/isort|isort@git+https://github.com/timothycrosley/isort|g' "
    'requirements/dev.txt; { tail -n1 requirements/requirements.txt | grep -q "." && echo ""; } '
    '>> requirements/requirements.txt; echo "pip==24.0" >> requirements/requirements.txt; pip install "pip==24.0"'
)
MYPY = f"{PIP} -r test-requirements.txt; {EDITABLE}"
PANDAS = f"{PIP} -ve . --no-build-isolation -Ceditable-verbose=true; pip uninstall pytest-qt -y"

SWE_GYM = {
    "bokeh/bokeh": {
        "0": Commands(
            "pytest -rA -n0",
            'pip install "setuptools<66" "jinja2<3.1"; printf "1\n" | python setup.py develop; bokeh sampledata',
        ),
        "3.0": Commands("pytest -rA -n0", f"{EDITABLE}; {PIP} bokeh_sampledata"),
    },
    "conan-io/conan": {"0": OLD_CONAN, "1.60": CONAN, "2.0": OLD_CONAN, "2.1": CONAN},
    "dask/dask": {"0": Commands(f"{SERIAL} --color=no", f"{PIP} --no-deps -e .")},
    "facebookresearch/hydra": {"0": replace(HYDRA, install=f"{OLD_HYDRA}; {HYDRA.install}"), "1.3": HYDRA},
    "getmoto/moto": {"0": Commands(SERIAL, "make init")},
    "iterative/dvc": {
        "0": Commands(install=f'{DVC}; {PIP} "numpy<=1.20"; {PIP} "pytest<8"'),
        "3.4": Commands(install=DVC),
    },
    "modin-project/modin": {
        "0": Commands(SERIAL, f"{EDITABLE}; {PIP} numpy==1.23.1 protobuf==3.20.1"),
        "0.20": Commands(SERIAL),
    },
    "pandas-dev/pandas": {
        "0": Commands("pytest -rA --tb=long", f"{PIP} 'numpy<2'; {PANDAS}"),
        "2.2": Commands("pytest -rA --tb=long", PANDAS),
    },
    "project-monai/monai": {"0": Commands(install=MONAI)},
    "pydantic/pydantic": {
        "0": Commands(
            "pytest -rA --tb=short -vv -o console_output_style=classic --no-header",
            'export PATH="$HOME/.local/bin:$PATH"; pdm add pre-commit; make install',
            reader="pydantic",
        )
    },
    "python/mypy": {
        "0": Commands(f"{SERIAL} -k", f"{MYPY}; pip install pytest pytest-xdist; hash -r"),
        "1.0": Commands(f"{SERIAL} -k", f"{MYPY}; hash -r"),
        "1.7": Commands("pytest -rA -k", f"{MYPY}; hash -r"),
    },
}


def commands(repo: str, version: str | float) -> Commands:
    history = SWE_BENCH.get(repo) or SWE_GYM.get(repo)
    if not history:
        raise BadInput(
            f"repo: {repo[:80]!r} is not in SWE-bench, SWE-bench Multilingual or SWE-Gym; "
            "a row from elsewhere needs image, test_cmds and log_parser"
        )
    # Saved as a number, 1.10 has become 1.1.
    spellings = [version] if isinstance(version, str) else [f"{version}", f"{version}0"]
    found = {[step for since, step in history.items() if _number(since) <= _number(text)][-1] for text in spellings}
    if len(found) > 1:
        raise BadInput(f"version: {version} could be {' or '.join(spellings)}, which differ; give it as text")
    return found.pop()


def _number(version: str) -> tuple[int, int]:
    match = re.match(r"\s*v?(\d{1,12})(?:\.(\d{1,12}))?", version, re.IGNORECASE)
    if not match:
        raise BadInput(f"version: {version[:40]!r} must look like 4.2")
    return int(match[1]), int(match[2] or 0)
