"""Reading evaluations back from the store."""

import art_trace as art


def evaluated(run, step):
    """The held-out trajectories of a run at one step, by question."""
    found = art.Store().trajectories(
        "id IN (SELECT trajectory_id FROM verdicts "
        f"WHERE run = '{run}' AND step = {step} AND split = 'eval')"
    )
    return {trajectory.input["question"]: trajectory for trajectory in found}


def accuracy(trajectories):
    """Only a right answer counts here; the reward also gives partial credit."""
    return sum(t.reward == 1 for t in trajectories.values()) / len(trajectories)
