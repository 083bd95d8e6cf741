"""All that art_train may use of art_trace beyond its public names.

Both packages ship in one distribution, so these names can change with them; making them public
would freeze them. import-linter keeps the trainer to this one door.
"""

from art_trace.capture.rewards import BadReward as BadReward
from art_trace.capture.rewards import checked_reward as checked_reward
from art_trace.capture.rewards import function_name as function_name
from art_trace.capture.training import Rollout as Rollout
from art_trace.capture.training import route_to_policy as route_to_policy
from art_trace.proxy.backend import ProviderError as ProviderError
from art_trace.proxy.backend import Question as Question
from art_trace.proxy.server import serving as serving
from art_trace.records import Choice as Choice
from art_trace.records import Reward as Reward
from art_trace.records import Step as Step
from art_trace.records import Verdict as Verdict
from art_trace.records import new_id as new_id
from art_trace.store.journal import journal_for as journal_for
