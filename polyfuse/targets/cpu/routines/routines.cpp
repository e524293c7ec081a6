// One object file, so that the routines share their tiles.
#include "attention.cpp"
#include "matmul.cpp"
