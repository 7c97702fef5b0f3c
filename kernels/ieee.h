// Every check of ampguard's asks whether a number is finite, and -ffast-math lets the compiler assume that it is. Both
// builds turn that flag off for our sources. This header stops a build in which a later flag has won.
#pragma once

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "ampguard cannot see inf or NaN under -ffast-math or its parts. Compile its sources with -fno-fast-math last."
#endif

namespace ampguard {

// The linker keeps one copy of std::isfinite for the whole program, which may have been compiled with -ffast-math and
// always return true. Only our own sources compile the two functions below.
inline bool is_finite(double value) { return __builtin_isfinite(value) != 0; }
inline bool is_nan(double value) { return __builtin_isnan(value) != 0; }

}  // namespace ampguard
