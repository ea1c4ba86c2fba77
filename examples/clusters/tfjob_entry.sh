#!/bin/bash
# Runs the trainer with the given flags, and exits as Kubeflow's `ExitCode` policy expects: it
# restarts a pod after status 143, and fails the job after 1 or 2.
# FAILURE_LOG is a file on the shared volume, since that policy does not count its restarts.
python -m tfga.train "$@" &
trap 'kill -TERM $!' TERM
wait $! || wait $!  # A signal ends the first wait, while the trainer is still saving.
status=$?

if ((status == 75)); then
  exit 143
elif ((status == 1)); then  # A lost worker, or a bug.
  date >>"${FAILURE_LOG:?}"
  (($(wc -l <"$FAILURE_LOG") <= 20)) && exit 143
fi
exit $status
