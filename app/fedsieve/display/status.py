"""What `fedsieve status` says, from the run folder alone."""

from typing import Any

from fedsieve.display.wording import summary_text
from fedsieve.summary import read_summary
from fedsieve_common.text import name_list
from fedsieve_server.membership import Roster
from fedsieve_server.monitoring.presence import Presence, read_presence
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import RunTotals, read_history

_MOST_NAMES = 40


def gather_status(folder: RunFolder) -> dict[str, Any]:
    folder.require()
    state = {"status": "not started", "error": ""} | read_summary(folder)
    running, roster = folder.is_held(), Roster(folder)
    if running or state["status"] == "running":
        state |= {"status": "running" if running else "interrupted", "error": "", "detection": {}}
    presence = read_presence(folder) if running else Presence()
    invited = roster.active
    return {
        **state,
        **RunTotals(read_history(folder.history)).summary(),
        "invited": list(invited),
        "revoked": sorted({member.name for member in roster.members.values()} - invited.keys()),
        "connected": presence.connected,
        "waiting": presence.waiting,
    }


def status_text(state: dict[str, Any]) -> str:
    progress = f", {state['rounds']} of {state['planned_rounds']} rounds" if "planned_rounds" in state else ""
    lines = [f"Status: {state['status']}{progress}", state["error"], state["waiting"]]
    absent = sorted(set(state["invited"]) - set(state["connected"]))
    groups = {
        "Connected": state["connected"],
        "Not connected" if state["status"] == "running" else "Invited": absent,
        "Revoked": state["revoked"],
    }
    lines += [f"{label} ({len(names)}): {name_list(names, _MOST_NAMES)}" for label, names in groups.items() if names]
    if state["rounds"]:
        lines.append(summary_text(state))
    return "\n".join(filter(None, lines))
