// Expands tiles in place. They may lie across the link, so each is first fetched into its own raw bytes, with
// every word read once and in order.

@group(0) @binding(0) var<storage, read_write> raw: array<u32>;
@group(0) @binding(1) var<storage, read> source: array<u32>;

const HEADER = GROUPS_START / 4;
var<workgroup> header: array<u32, HEADER>;
// Memory is written in sectors of so many words, so neighbours write each other's. One word of padding
// keeps them in different banks.
const SECTOR = 8u;
var<workgroup> sectors: array<u32, THREADS * (SECTOR + 1)>;
var<workgroup> ranked: array<u32, RANKS>;

// The two words that the next bit lies in or before, the word after them, and the bits that are used up.
var<private> window: vec2<u32>;
var<private> next_word: u32;
var<private> last_word: u32;
var<private> used: u32;
var<private> mask: vec2<u32>;

fn header_byte(place: u32) -> u32 {
    return (header[place / 4] >> (place % 4 * 8)) & 0xff;
}

// A thread reads ahead of its group, but never into another tile.
fn fetch() -> u32 {
    next_word++;
    return raw[min(next_word - 1, last_word)];
}

fn peek() -> u32 {
    return (window.x >> used) | ((window.y << 1) << (31 - used));
}

fn skip(count: u32) {
    used += count;
    if used >= 32 {
        used -= 32;
        window = vec2(window.y, fetch());
    }
}

fn take(count: u32) -> u32 {
    let value = peek() & low_bits(count);
    skip(count);
    return value;
}

fn next_element(is_coded: bool) -> u32 {
    let is_present = (mask.x & 1) != 0;
    mask = vec2((mask.x >> 1) | (mask.y << 31), mask.y >> 1);
    if !is_present {
        return 0u;
    }
    if !is_coded {
        return take(job.bits);
    }
    let code = peek();
    let ones = firstTrailingBit(~code | (1u << ESCAPE));
    let rank = select(ones + 1, code & 3, ones < 2);
    let exponent = select((code >> ESCAPE) & 0xff, ranked[min(rank, ESCAPE)], ones < ESCAPE);
    skip(select(ESCAPE + 8, max(rank, 2u), ones < ESCAPE));
    let mantissa = job.bits - 9;
    let rest = take(mantissa + 1);
    return ((((rest >> mantissa) << 8) | exponent) << mantissa) | (rest & low_bits(mantissa));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let own = job.first + id.x * (TILE / 4);
    last_word = own + (min(job.size - id.x * TILE, TILE) - 1) / 4;
    let tile = start_of(id.x);
    for (var word = thread; word < start_of(id.x + 1) - tile; word += THREADS) {
        let value = source[tile + word];
        if word < HEADER {
            header[word] = value;
        } else if own + word - HEADER <= last_word {
            raw[own + word - HEADER] = value;
        }
    }
    workgroupBarrier();
    storageBarrier();

    if thread < RANKS {
        ranked[thread] = header_byte(thread);
    }
    let length = header_byte(LENGTHS_START + thread);
    let start = place_group(thread, length);
    next_word = own + start / 4 - HEADER;
    window.x = fetch();
    window.y = fetch();
    used = start % 4 * 8;

    let is_raw = length == group_size(id.x, thread);
    mask = vec2(select(0u, 0xffffffffu, length > 0));
    if length > 0 && !is_raw && header_byte(RANKS) != 0 {
        mask.x = take(32u);
        if job.bits == 16 {
            mask.y = take(32u);
        }
    }
    let is_coded = !is_raw && job.has_exponents != 0;
    var words: array<u32, GROUP / 4>;
    for (var index = 0u; index < GROUP / 4; index++) {
        var word = next_element(is_coded);
        if job.bits == 16 {
            word |= next_element(is_coded) << 16;
        }
        words[index] = word;
    }
    storageBarrier();

    for (var first = 0u; first < GROUP / 4; first += SECTOR) {
        for (var index = 0u; index < SECTOR; index++) {
            sectors[thread * (SECTOR + 1) + index] = words[first + index];
        }
        workgroupBarrier();
        for (var group = thread / SECTOR; group < THREADS; group += THREADS / SECTOR) {
            let word = (id.x * TILE + group * GROUP) / 4 + first + thread % SECTOR;
            if 4 * word < job.size {
                raw[job.first + word] = sectors[group * (SECTOR + 1) + thread % SECTOR];
            }
        }
        workgroupBarrier();
    }
}
