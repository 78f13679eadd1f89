// See src/cuda/mailbox.rs.

#pragma once

// The kernel's first threads each send a word.
DEVICE void deliver(const Post& post) {
  const u64 word = thread_id();
  if (word < post.count) ((volatile u64*)post.to)[word] = post.from[word];
}
