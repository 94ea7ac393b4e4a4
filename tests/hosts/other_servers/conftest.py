import sys

from harness import ROOT

sys.path.append(str(ROOT))  # for perf.servers, which starts both hosts
