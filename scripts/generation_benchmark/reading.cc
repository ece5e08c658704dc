// Reads one word of each cache line, at several places at once. One core fetches more lines at a
// time that way than along a single stream.
extern "C" long read_streams(const long* words, long count, long streams) {
  constexpr long kWordsInLine = 8;
  const long length = count / streams;
  long sum = 0;
  for (long at = 0; at < length; at += kWordsInLine) {
    for (long stream = 0; stream < streams; ++stream) sum += words[stream * length + at];
  }
  return sum;
}
