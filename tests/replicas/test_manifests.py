import subprocess
from pathlib import Path

import pytest
import yaml
from harness import ROOT


def validate(text):
    command = [ROOT / "build/schemas/bin/python", Path(__file__).with_name("validate.py")]
    return subprocess.run(command, input=text, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "named"),
    [
        ("kserve.yaml", "mountPath:", "mountAt:", "mountAt"),
        ("kserve.yaml", "minReplicas: 2", "minReplicas: two", "minReplicas"),
        ("autoscaling.yaml", "averageValue:", "meanValue:", "meanValue"),
    ],
)
def test_a_template_fits_its_schema_and_a_mistake_does_not(name, right, wrong, named):
    text = (ROOT / "configs/deploy" / name).read_text()
    as_it_is, changed = validate(text), validate(text.replace(right, wrong))
    assert as_it_is.returncode == 0, as_it_is.stderr
    assert (changed.returncode, named in changed.stderr) == (1, True), changed.stderr


def test_the_service_is_restarted_once_it_is_not_ready_and_keeps_nvidia_s_entrypoint():
    manifest = yaml.safe_load((ROOT / "configs/deploy/kserve.yaml").read_text())
    (container,) = manifest["spec"]["predictor"]["containers"]
    for name in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert "/v2/health/ready" in str(container[name])
        assert container[name]["timeoutSeconds"] >= 10
    assert "tritonbatch probe &&" in container["livenessProbe"]["exec"]["command"][-1]
    assert "command" not in container
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
