goal: >-
  Flag the lines of a web server's access log that show path traversal, SQL injection, script injection
  or shell injection, and leave ordinary requests alone, however odd they look. A line reads
  `192.0.2.7 "GET /search?q=red+shoes HTTP/1.1" 200 5120`, and `is_malicious` returns True or False for it.
  The hidden logs also hold payloads, disguises and innocent requests that the public ones lack,
  so recognise the technique and not the string. The score is balanced accuracy in percent:
  flagging everything or nothing gets 50.
evolvable: [solution.py]
contract: [is_malicious]
judge: {public_dir: judge/public, holdout_dir: judge/holdout}  # written by judge/generate.py
limits: {seconds: 10}
search: {generations: 30, candidates: 32}
