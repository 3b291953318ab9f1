goal: >-
  Find a short round trip through 1,000 cities, spread evenly over a square of side 1,000,000.
  The program reads their number and then each city's whole x and y from standard input, and prints
  every city's index, counted from 0, once in the order of the trip. It is built with
  `gcc -O2 tour.c -lm`, and has one core. Keep a run to about a second, since building counts towards
  the time limit. The score is the trip's Euclidean length, in sides of the square.
evolvable: [tour.c]
image: {base: "python:3.12"}  # any image with gcc, and Python 3.11 or later
judge: {direction: minimize, public_cases: 2, holdout_cases: 12}
limits: {seconds: 10}
search: {generations: 10, candidates: 4}
