// The forward pass on Hopper.

#if PX_HEAD == 64
typedef Plan<64, 2, OVERLAP | IN_REGISTERS> ForwardPlan;
#else
typedef Plan<64, 1, OVERLAP | IN_REGISTERS | PREFETCH> ForwardPlan;
#endif

RESIDENT_KERNEL(attention, Attention, ForwardPlan::BLOCKS) {
    enum { COLUMNS = ForwardPlan::COLUMNS };
    typedef Shared<ForwardPlan, 1, Presence<COLUMNS>> Memory;
    typedef KeyWalk<Memory, true> Walk;
    __shared__ Memory shared;
    const Descriptors<Memory> descriptors(shared);
    const f32 rate = computed_once(f32(a.scale) * LOG2_E);
    const i32 end = i32(a.queries);
    const auto fetch_own = [&](const Task &task) {
        shared.own[0].fetch(a, a.q.of(task.sample, task.head), task.first, end);
    };
    for_own_tasks<Walk>(a, shared, fetch_own, [&](Walk &walk, auto move_on) {
        const OwnRows<Memory> q(descriptors, 0);
        Softmax softmax;
        Block<COLUMNS> weights;
        Factor<COLUMNS> narrow_weights;
        Totals totals;
        const auto dots = [&](i32 stage) { q.start_dots(weights, descriptors.of_tile(stage, 0)); };
        const auto weigh = [&](i32 tile, i32 stage) {
            pin(weights);
            walk.hide(tile, stage, -infinity(), weights);
            softmax.absorb(rate, weights);
            pin(weights);
        };
        const auto narrow = [&] {
            pin_all(weights, totals);
            narrow_weights = weights;
            softmax.rescale(totals);
            pin_all(narrow_weights, totals);
        };
        const auto sums = [&](i32 stage) {
            start_sums(totals, narrow_weights, descriptors.of_tile(stage, 1));
        };
        for_tiles<ForwardPlan>(walk, dots, weigh, narrow, sums);
        pin(totals);

        const Task task = walk.task;
        move_on();
        walk.restore(task, totals);
        softmax.finish(a, task, totals);
        shared.between_tasks.results.write(a, totals, a.y.of(task.sample, task.head),
                                           task.first + warp_row(), end);
    });
}
