// All that a generated kernel includes.
#pragma once
#include "arrays.h"
#include "attention.h"
#include "dwords.h"
#include "float8.h"
#include "reductions.h"
#include "functions.h"
#include "matmul.h"
#include "team.h"
#include "transpose.h"
