// All that a generated kernel includes.
#pragma once
#include "arrays.h"
#include "folds.h"
#include "functions.h"
#include "product.h"
#include "team.h"
#include "transpose.h"
