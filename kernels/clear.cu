KERNEL(THREADS) clear_words(Clear job) {
  await_previous_kernel();
  admit_next_kernel();
#pragma unroll 4
  for (u64 word = thread_id(); word < job.count; word += thread_count()) job.words[word] = 0;
}
