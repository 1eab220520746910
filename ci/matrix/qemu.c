/* Teaches the meter's QEMU `vmadot`. ci/lab includes this in its RISC-V translator, as one more decoder. */
#include "vmadot.h"

static void run_vmadot(CPURISCVState *env, uint32_t word) {
    if (env->vill || !vmadot(word, (uint8_t *)env->vreg, riscv_cpu_cfg(env)->vlenb, env->vtype, env->vl))
        riscv_raise_exception(env, RISCV_EXCP_ILLEGAL_INST, GETPC());
}

static bool decode_vmadot(DisasContext *ctx, uint32_t word) {
    static TCGHelperInfo helper = {.name = "vmadot", .typemask = dh_typemask(env, 1) | dh_typemask(i32, 2)};
    if (!is_vmadot(word) || !require_rvv(ctx)) return false;
    tcg_gen_call2(run_vmadot, &helper, NULL, tcgv_ptr_temp(tcg_env), tcgv_i32_temp(tcg_constant_i32(word)));
    return true;
}
