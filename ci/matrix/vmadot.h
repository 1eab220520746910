/* A model of SpacemiT's `vmadot`, from the description of the instruction. It has not been compared with a board.
 * qemu.c and board.c both run it. */
#include <stdbool.h>
#include <stdint.h>

static inline bool is_vmadot(uint32_t word) { return (word & 0xfe00407f) == 0xe200002b; }

static inline int vmadot_factor(uint8_t byte, bool is_signed) { return is_signed ? (int8_t)byte : byte; }

/* Adds a @ b.T to the sums, in the 32 `registers` of `vlenb` bytes each. False where a core would trap. */
static inline bool vmadot(uint32_t word, uint8_t *registers, unsigned vlenb, uint64_t vtype, uint64_t vl) {
    unsigned vd = word >> 7 & 31, vs1 = word >> 15 & 31, vs2 = word >> 20 & 31;
    unsigned side = vlenb == 32 ? 4 : vlenb == 128 ? 8 : 0;
    bool e8_m1 = (vtype & ~0xc0ull) == 0; /* with any tail and mask policy */
    if (!is_vmadot(word) || !side || !e8_m1 || vl != vlenb) return false;
    if (vd & 1 || (vs1 & ~1u) == vd || (vs2 & ~1u) == vd) return false;

    unsigned depth = vlenb / side;
    uint32_t *sums = (uint32_t *)(registers + vd * vlenb);
    for (unsigned cell = 0; cell < side * side; cell++) {
        const uint8_t *row = registers + vs1 * vlenb + cell / side * depth;
        const uint8_t *column = registers + vs2 * vlenb + cell % side * depth;
        int dot = 0;
        for (unsigned step = 0; step < depth; step++)
            dot += vmadot_factor(row[step], word & 1 << 13) * vmadot_factor(column[step], word & 1 << 12);
        sums[cell] += dot;
    }
    return true;
}
