"""Reads the library's metrics from a server's Prometheus endpoint."""

from collections import defaultdict

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from ..._errors import ToolError


def read_totals(url: str, model: str) -> dict[str, float]:
    """A model's series, added up over its instances, under names such as "calls_total".

    The label `kind` stays in the name, as in "elements_total:padding".
    """
    if not url.startswith(("http://", "https://")):
        raise ToolError(f"the URL of the metrics is {url!r}, expected http://host:port")
    page = f"{url.rstrip('/').removesuffix('/metrics')}/metrics"
    try:
        # A connection that is kept open would hold up the server's shutdown.
        reply = urllib3.request("GET", page, headers={"Connection": "close"}, timeout=10, retries=0)
        families = list(text_string_to_metric_families(reply.data.decode()))
    except (urllib3.exceptions.HTTPError, ValueError):
        raise ToolError(f"there are no metrics at {page}. Triton's port for them is 8002") from None
    totals: dict[str, float] = defaultdict(float)
    for family in families:
        for name, labels, value, *_ in family.samples:
            if name.startswith("tritonbatch_") and labels.get("model") == model:
                kind = f":{labels['kind']}" if "kind" in labels else ""
                totals[name.removeprefix("tritonbatch_") + kind] += value
    return dict(totals)
