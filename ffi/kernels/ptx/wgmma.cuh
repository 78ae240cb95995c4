// The tensor-core instruction: a warpgroup (four warps) adds a 64 x N x 32-byte product to its
// accumulators, asynchronously.
//
// Accumulator i of a thread is row (warp % 4) * 16 + lane / 4 + (i & 2 ? 8 : 0) and column
// i / 4 * 8 + lane % 4 * 2 + i % 2 of the 64 x N result.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

// Where an operand lies in shared memory, in wgmma's encoding.
using Descriptor = unsigned long long;

// The first of the two rows whose accumulators this thread holds; the other is 8 further on.
__forceinline__ int accumulator_row() { return threadIdx.x / 32 * 16 + lane_index() / 4; }

// Comes before the first wgmma that uses registers which other instructions have touched.
__forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` committed groups are still running.
template <int Pending>
__forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving any use of the
// accumulators across the point of the call.
template <int Count>
__forceinline__ void pin(float (&values)[Count]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <class Integer, int Count>
__forceinline__ void pin(Integer (&values)[Count]) {
#pragma unroll
  for (Integer& value : values) asm volatile("" : "+r"(value)::"memory");
}

// The parts of the instruction's text that depend on the types, and on which way operands lie.
// Floating-point operands take a sign each, and 16-bit ones a transposition flag too.
// clang-format off
template <Type A, Type B> struct WgmmaTypes;
template <> struct WgmmaTypes<bf16, bf16> { static constexpr char kText[] = "k16.f32.bf16.bf16"; };
template <> struct WgmmaTypes<f16, f16>   { static constexpr char kText[] = "k16.f32.f16.f16"; };
template <> struct WgmmaTypes<f32, f32>   { static constexpr char kText[] = "k8.f32.tf32.tf32"; };
template <> struct WgmmaTypes<e4m3, e4m3> { static constexpr char kText[] = "k32.f32.e4m3.e4m3"; };
template <> struct WgmmaTypes<e4m3, e5m2> { static constexpr char kText[] = "k32.f32.e4m3.e5m2"; };
template <> struct WgmmaTypes<e5m2, e4m3> { static constexpr char kText[] = "k32.f32.e5m2.e4m3"; };
template <> struct WgmmaTypes<e5m2, e5m2> { static constexpr char kText[] = "k32.f32.e5m2.e5m2"; };
template <> struct WgmmaTypes<s8, s8>     { static constexpr char kText[] = "k32.s32.s8.s8"; };
// clang-format on

template <Type A, Type B, bool AKMajor, bool BKMajor, bool AInRegisters = false>
struct WgmmaText {
  static_assert(bits_of(A) == 16 || (AKMajor && BKMajor), "only 16-bit operands may be transposed");
  using Types = WgmmaTypes<A, B>;

  // ",1,1,0,1" at its longest, with blanks for the flags that a type does not take.
  static_assert(!AInRegisters || (AKMajor && BKMajor), "then a has no flag, and b's comes first");
  static constexpr int kLength = A == s8 ? 0 : bits_of(A) != 16 ? 4 : AInRegisters ? 6 : 8;
  static constexpr char kLongest[] = {',', '1', ',', '1', ',', '1' - AKMajor, ',', '1' - BKMajor};
  static constexpr char at(int i) { return i < kLength ? kLongest[i] : ' '; }
  static constexpr char kFlags[] = {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), 0};
};

// Wgmma<N>::run<Text>(d, a, b, keep) is d = a * b^T + (keep ? d : 0). `a` is a descriptor, or four
// registers: those of a thread's two rows for the first half of the step, then for the second.
template <int N>
struct Wgmma;

// Inline PTX wants every register spelled out, so these list the N / 2 accumulators of each width.
// clang-format off
#define MIRCUDA_COLUMNS_8(F, X) F(0) X(1) X(2) X(3)
#define MIRCUDA_COLUMNS_16(F, X) MIRCUDA_COLUMNS_8(F, X) X(4) X(5) X(6) X(7)
#define MIRCUDA_COLUMNS_32(F, X) MIRCUDA_COLUMNS_16(F, X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define MIRCUDA_COLUMNS_48(F, X) MIRCUDA_COLUMNS_32(F, X) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define MIRCUDA_COLUMNS_64(F, X) MIRCUDA_COLUMNS_48(F, X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define MIRCUDA_COLUMNS_80(F, X) MIRCUDA_COLUMNS_64(F, X) X(32) X(33) X(34) X(35) X(36) X(37) X(38) X(39)
#define MIRCUDA_COLUMNS_96(F, X) MIRCUDA_COLUMNS_80(F, X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define MIRCUDA_COLUMNS_112(F, X) MIRCUDA_COLUMNS_96(F, X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)
#define MIRCUDA_COLUMNS_128(F, X) MIRCUDA_COLUMNS_112(F, X) X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define MIRCUDA_COLUMNS_144(F, X) MIRCUDA_COLUMNS_128(F, X) X(64) X(65) X(66) X(67) X(68) X(69) X(70) X(71)
#define MIRCUDA_COLUMNS_160(F, X) MIRCUDA_COLUMNS_144(F, X) X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79)
#define MIRCUDA_COLUMNS_176(F, X) MIRCUDA_COLUMNS_160(F, X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87)
#define MIRCUDA_COLUMNS_192(F, X) MIRCUDA_COLUMNS_176(F, X) X(88) X(89) X(90) X(91) X(92) X(93) X(94) X(95)
#define MIRCUDA_COLUMNS_208(F, X) MIRCUDA_COLUMNS_192(F, X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103)
#define MIRCUDA_COLUMNS_224(F, X) MIRCUDA_COLUMNS_208(F, X) X(104) X(105) X(106) X(107) X(108) X(109) X(110) X(111)
#define MIRCUDA_COLUMNS_240(F, X) MIRCUDA_COLUMNS_224(F, X) X(112) X(113) X(114) X(115) X(116) X(117) X(118) X(119)
#define MIRCUDA_COLUMNS_256(F, X) MIRCUDA_COLUMNS_240(F, X) X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)

#define MIRCUDA_FIRST_NAME(i) "%" #i
#define MIRCUDA_NEXT_NAME(i) ", %" #i
#define MIRCUDA_FIRST_FLOAT(i) "+f"(d[i])
#define MIRCUDA_NEXT_FLOAT(i) , "+f"(d[i])
#define MIRCUDA_FIRST_INT(i) "+r"(d[i])
#define MIRCUDA_NEXT_INT(i) , "+r"(d[i])

#define MIRCUDA_RUN(N, ACCUMULATOR, KIND, TYPES, FLAGS, KEEP, A, B)                           \
  template <class Text>                                                                      \
  static __forceinline__ void run(ACCUMULATOR* d, Descriptor a, Descriptor b, bool keep) {   \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;\n"                     \
                 "wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES " {"                      \
                 MIRCUDA_COLUMNS_##N(MIRCUDA_FIRST_NAME, MIRCUDA_NEXT_NAME)                  \
                 "}, %" #A ", %" #B ", keep%" #FLAGS "; }"                                   \
                 : MIRCUDA_COLUMNS_##N(MIRCUDA_FIRST_##KIND, MIRCUDA_NEXT_##KIND)            \
                 : "C"(Text::Types::kText), "C"(Text::kFlags), "r"(int(keep)), "l"(a), "l"(b)); \
  }

#define MIRCUDA_RUN_FROM_REGISTERS(N, TYPES, FLAGS, KEEP, B, A0, A1, A2, A3)                  \
  template <class Text>                                                                      \
  static __forceinline__ void run(float* d, const Word (&a)[4], Descriptor b, bool keep) {   \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;\n"                     \
                 "wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES " {"                      \
                 MIRCUDA_COLUMNS_##N(MIRCUDA_FIRST_NAME, MIRCUDA_NEXT_NAME)                  \
                 "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", keep%" #FLAGS "; }"  \
                 : MIRCUDA_COLUMNS_##N(MIRCUDA_FIRST_FLOAT, MIRCUDA_NEXT_FLOAT)              \
                 : "C"(Text::Types::kText), "C"(Text::kFlags), "r"(int(keep)), "l"(b),       \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                              \
  }

// The numbers after N are those of the operands that follow the accumulators.
#define MIRCUDA_WGMMA(N, TYPES, FLAGS, KEEP, A, B, C, D, E)  \
  template <>                                                \
  struct Wgmma<N> {                                          \
    MIRCUDA_RUN(N, float, FLOAT, TYPES, FLAGS, KEEP, A, B)   \
    MIRCUDA_RUN(N, int, INT, TYPES, FLAGS, KEEP, A, B)       \
    MIRCUDA_RUN_FROM_REGISTERS(N, TYPES, FLAGS, KEEP, A, B, C, D, E) \
  };

MIRCUDA_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
MIRCUDA_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
MIRCUDA_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
MIRCUDA_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
MIRCUDA_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
MIRCUDA_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
MIRCUDA_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
MIRCUDA_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
MIRCUDA_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
MIRCUDA_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
MIRCUDA_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
MIRCUDA_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
MIRCUDA_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
MIRCUDA_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
MIRCUDA_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
MIRCUDA_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
MIRCUDA_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace mircuda
