"""Everything that runs on Ray. Only this package's modules import it, and only for `--ray`."""

from art_train.cluster.connection import connected as connected
