#pragma once

// After a count, for a call that did not wait to see it: whether the splits mean nothing.
DEVICE bool is_refused(const Outcome& outcome) {
  const Status& status = *outcome.status;
  return status.fault || max(status.pairs, status.pairs_so_far) > outcome.most_pairs;
}
