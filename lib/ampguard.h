// Mixed-precision training for LibTorch. docs/library.md is the manual.
#pragma once

#include "ampguard/amp/autocast.h"
#include "ampguard/amp/cast_weights.h"
#include "ampguard/amp/grad_scaler.h"
#include "ampguard/amp/recompute.h"
#include "ampguard/averaging/batch_norm.h"
#include "ampguard/averaging/weight_average.h"
#include "ampguard/base/repeatable.h"
#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/optim/optimizers.h"
#include "ampguard/parallel/data_parallel.h"
#include "ampguard/ranks/gathered.h"
#include "ampguard/ranks/ranks.h"
#include "ampguard/ranks/sampler.h"
#include "ampguard/train/trainer.h"
