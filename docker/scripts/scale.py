"""Reads `docker compose config --format json`, and prints the same project with as many workers as WORKERS says."""

import copy
import json
import sys
from typing import Any

MOST_WORKERS = 256  # the image has a mount point for each

project = json.load(sys.stdin)
coordinator, template = project["services"]["coordinator"], project["services"]["worker-1"]
count = coordinator["environment"]["WORKERS"]
if not (count.isdecimal() and 1 <= int(count) <= MOST_WORKERS):
    sys.exit(f"Error: WORKERS={count} should be a whole number from 1 to {MOST_WORKERS}")


def without_own_volumes(service: dict[str, Any]) -> dict[str, Any]:
    mounts = [mount for mount in service["volumes"] if not mount["target"].startswith(("/invite", "/state"))]
    return copy.deepcopy(service | {"volumes": mounts})


services = project["services"] = {"coordinator": without_own_volumes(coordinator)}
volumes = project["volumes"] = {"runs": project["volumes"]["runs"]}
for number in range(1, int(count) + 1):
    name, mount = f"worker-{number}", {"type": "volume", "source": f"invite-{number}"}
    services[name] = without_own_volumes(template) | {"hostname": name}
    services[name]["volumes"].append(mount | {"target": "/invite", "read_only": True})
    services[name]["volumes"].append({"type": "volume", "source": f"state-{number}", "target": "/state"})
    services["coordinator"]["volumes"].append(mount | {"target": f"/invites/{name}"})
    volumes |= {mount["source"]: {}, f"state-{number}": {}}
json.dump(project, sys.stdout)
