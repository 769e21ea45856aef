// Distance fields in tiles, as in field.cu. Here a round launches every tile, and those that nobody
// has woken leave at once. No loop depends on the grid's size, since lavapipe cuts long ones short.

const TILE = 32u;
const GROUP = 4u * TILE;
const SIDE = TILE + 2u;
const PITCH = SIDE + 1u;
const MAX_SWEEPS = 8u;
// As in src/ops/field.rs.
const FAR = 0x7FFFFFFFu / 4u;
const BLOCKED = 0x80000000u;

struct Arguments {
    layers: u32,
    height: u32,
    width: u32,
    step: u32,
    diag: u32,
    via: u32,
    round: u32,
}

@group(0) @binding(0) var<storage, read> a: Arguments;
// Bytes: `pass`, `target`, and one layer of vias.
@group(0) @binding(1) var<storage, read> flags: array<u32>;
@group(0) @binding(2) var<storage, read_write> costs: array<atomic<u32>>;
// All 0 at first. The latest round for which any tile, each tile, and each stack of tiles has been
// woken; then for each place, FAR less its cost through a via.
@group(0) @binding(3) var<storage, read_write> state: array<atomic<u32>>;

var<workgroup> tile: array<atomic<i32>, SIDE * PITCH>;
var<workgroup> has_changed: atomic<u32>;
var<workgroup> verdict: u32;

struct Thread {
    @builtin(local_invocation_index) lane: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
}

fn places() -> u32 { return a.height * a.width; }
fn cells() -> u32 { return a.layers * places(); }
fn across() -> u32 { return (a.width + TILE - 1u) / TILE; }
fn down() -> u32 { return (a.height + TILE - 1u) / TILE; }
fn stacks() -> u32 { return down() * across(); }
fn flag(index: u32) -> bool { return ((flags[index / 4u] >> (index % 4u * 8u)) & 0xFFu) != 0u; }
fn is_target(cell: u32) -> bool { return flag(cells() + cell); }
fn has_via(place: u32) -> bool { return flag(2u * cells() + place); }
fn via_slot(place: u32) -> u32 { return 1u + (a.layers + 1u) * stacks() + place; }

fn cell_of(thread: Thread) -> u32 {
    return (thread.group.y * thread.groups.x + thread.group.x) * GROUP + thread.lane;
}

// Whether that made the place cheaper for the other layers.
fn offer_via(place: u32, cost: u32) -> bool {
    let gain = FAR - min(cost + a.via, FAR);
    return has_via(place) && atomicMax(&state[via_slot(place)], gain) < gain;
}

// The layer after the last stands for the whole stack.
fn wake(layer: u32, row: u32, column: u32) {
    if row >= down() || column >= across() { return; }
    atomicStore(&state[1u + layer * stacks() + row * across() + column], a.round + 1u);
    atomicStore(&state[0], a.round + 1u);
}

// Whether any thread has set the flag, which is then cleared.
fn take_change(lane: u32) -> bool {
    workgroupBarrier();
    if lane == 0u { verdict = atomicExchange(&has_changed, 0u); }
    return workgroupUniformLoad(&verdict) != 0u;
}

// A blocked target stays blocked, and acts on its vias here.
@compute @workgroup_size(GROUP)
fn field_load(thread: Thread) {
    let cell = cell_of(thread);
    if cell >= cells() { return; }
    if is_target(cell) { _ = offer_via(cell % places(), 0u); }
    atomicStore(&costs[cell], select(BLOCKED, select(FAR, 0u, is_target(cell)), flag(cell)));
}

@compute @workgroup_size(GROUP)
fn field_store(thread: Thread) {
    let cell = cell_of(thread);
    if cell >= cells() { return; }
    atomicStore(&costs[cell], select(min(atomicLoad(&costs[cell]), FAR), 0u, is_target(cell)));
}

// With a ring of neighbours, and with what the vias offer.
fn load_tile(lane: u32, layer: u32, corner: vec2u) {
    for (var index = lane; index < SIDE * SIDE; index += GROUP) {
        let y = corner.y + index / SIDE - 1u;
        let x = corner.x + index % SIDE - 1u;
        var cost = BLOCKED;
        if y < a.height && x < a.width {
            let place = y * a.width + x;
            cost = atomicLoad(&costs[layer * places() + place]);
            if cost != BLOCKED && has_via(place) {
                cost = min(cost, FAR - atomicLoad(&state[via_slot(place)]));
            }
        }
        atomicStore(&tile[index / SIDE * PITCH + index % SIDE], bitcast<i32>(cost));
        if cost < FAR { atomicStore(&has_changed, 1u); }
    }
}

fn cost_at(index: u32) -> u32 { return bitcast<u32>(atomicLoad(&tile[index])); }

// A quarter of the group goes down, one up, one right and one left, a thread for each line.
fn sweep(lane: u32) {
    let direction = lane / TILE;
    let along = select(1u, PITCH, direction < 2u);
    let aside = PITCH + 1u - along;
    let forward = select(along, 0u - along, direction % 2u == 1u);
    var at = (lane % TILE + 1u) * aside + select(1u, TILE, direction % 2u == 1u) * along;
    for (var turn = 0u; turn < TILE; turn++) {
        let before = at - forward;
        let slanted = min(cost_at(before - aside), cost_at(before + aside)) + a.diag;
        let offer = i32(min(min(cost_at(before) + a.step, slanted), FAR));
        if offer < atomicLoad(&tile[at]) {
            atomicMin(&tile[at], offer);
            atomicStore(&has_changed, 1u);
        }
        at += forward;
        workgroupBarrier();
    }
}

// Wakes the tiles that a change concerns.
fn store_tile(lane: u32, layer: u32, row: u32, column: u32) {
    for (var index = lane; index < TILE * TILE; index += GROUP) {
        let y = row * TILE + index / TILE;
        let x = column * TILE + index % TILE;
        let place = y * a.width + x;
        let cost = cost_at((index / TILE + 1u) * PITCH + index % TILE + 1u);
        if y >= a.height || x >= a.width { continue; }
        if atomicExchange(&costs[layer * places() + place], cost) == cost { continue; }
        let other_row = row + u32(y % TILE == TILE - 1u) - u32(y % TILE == 0u);
        let other_column = column + u32(x % TILE == TILE - 1u) - u32(x % TILE == 0u);
        if other_row != row { wake(layer, other_row, column); }
        if other_column != column { wake(layer, row, other_column); }
        if other_row != row && other_column != column { wake(layer, other_row, other_column); }
        if offer_via(place, cost) { wake(a.layers, row, column); }
    }
}

@compute @workgroup_size(GROUP)
fn field_round(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) group: vec3u,
               @builtin(num_workgroups) groups: vec3u) {
    let number = group.y * groups.x + group.x;
    let layer = number / stacks();
    let stack = number % stacks();
    if layer >= a.layers { return; }
    if lane == 0u {
        let of_stack = atomicLoad(&state[1u + a.layers * stacks() + stack]);
        atomicStore(&has_changed, u32(max(atomicLoad(&state[1u + number]), of_stack) >= a.round));
    }
    if !take_change(lane) { return; }

    let row = stack / across();
    let column = stack % across();
    load_tile(lane, layer, vec2u(column, row) * TILE);
    var is_open = take_change(lane);
    for (var sweeps = 0u; is_open && sweeps < MAX_SWEEPS; sweeps++) {
        sweep(lane);
        is_open = take_change(lane);
    }
    store_tile(lane, layer, row, column);
    if is_open && lane == 0u { wake(layer, row, column); }
}
