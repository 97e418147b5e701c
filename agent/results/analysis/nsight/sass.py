"""NVIDIA's machine instructions, from Volta on: which unit each uses, and which registers it reads and writes."""

import functools
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from agent.results.analysis.source import Place


class Unit(Enum):
    GLOBAL = auto()
    LOCAL = auto()
    SHARED = auto()
    TEXTURE = auto()
    DOUBLE = auto()
    SPECIAL = auto()  # Transcendental functions.
    QUEUED = auto()  # Anything else whose latency varies, such as conversions, constants and shuffles.
    BARRIER = auto()
    FENCE = auto()
    CONTROL = auto()
    FIXED = auto()  # Arithmetic whose latency the compiler knows.
    UNKNOWN = auto()


_OPCODES = {
    Unit.GLOBAL: "LDG STG LD ST ATOM ATOMG RED REDG LDGSTS LDGMC CCTL UTMALDG UTMASTG UTMAREDG UTMAPF UBLKCP UBLKRED "
    "UBLKPF",
    Unit.LOCAL: "LDL STL CCTLL",
    Unit.SHARED: "LDS STS LDSM STSM ATOMS STAS REDAS",
    Unit.TEXTURE: "TEX TLD TLD4 TMML TXD TXQ SULD SUST SUATOM SURED CCTLT",
    Unit.DOUBLE: "DADD DMUL DFMA DSETP DMNMX DMMA",
    Unit.SPECIAL: "MUFU",
    Unit.QUEUED: "LDC LDCU S2R S2UR SHFL F2F F2I I2F I2I FRND FCHK POPC FLO BREV MATCH REDUX CREDUX MOVM B2R R2B BMOV "
    "QSPC LDGDEPBAR ARRIVES SYNCS HGMMA IGMMA QGMMA BGMMA LDT LDTM STT STTM UTCHMMA UTCIMMA UTCQMMA UTCOMMA UTCCP "
    "UTCSHIFT UTCBAR UTCATOMSWS UTMACCTL UTMACMDFLUSH",
    Unit.BARRIER: "BAR UCGABAR_ARV UCGABAR_WAIT",
    Unit.FENCE: "MEMBAR ERRBAR CGAERRBAR FENCE",
    Unit.CONTROL: "BRA BRX BRXU JMP JMX JMXU CALL RET EXIT KILL BPT BSSY BSYNC BREAK WARPSYNC YIELD NANOSLEEP NOP RTT "
    "DEPBAR WARPGROUP WARPGROUPSET ENDCOLLECTIVE ACQBULK ACQSHMINIT PREEXIT PMTRIG USETMAXREG SETCTAID SETLMEMBASE",
    Unit.FIXED: "FADD FADD2 FADD32I FFMA FFMA2 FFMA32I FMUL FMUL2 FMUL32I FMNMX FMNMX3 FSEL FSET FSETP FSWZADD FHADD "
    "FHFMA HADD2 HADD2_32I HFMA2 HFMA2_32I HMUL2 HMUL2_32I HMNMX2 HSET2 HSETP2 HMMA IMMA BMMA QMMA OMMA BMSK IABS IADD "
    "IADD3 IADD32I IDP IDP4A IMAD IMNMX IMUL IMUL32I ISCADD ISCADD32I ISETP LEA LOP LOP3 LOP32I SHF SHL SHR VABSDIFF "
    "VABSDIFF4 VHMNMX VIADD VIADDMNMX VIMNMX VIMNMX3 F2FP F2IP I2FP I2IP MOV MOV32I PRMT SEL SGXT PLOP3 PSETP P2R R2P "
    "CS2R CS2UR LEPC RPCMOV GETLMEMBASE VOTE VOTEU ELECT R2UR UBMSK UBREV UCLEA UF2F UF2FP UF2I UF2IP UFADD UFFMA UFLO "
    "UFMNMX UFMUL UFRND UFSEL UFSET UFSETP UI2F UI2FP UI2I UI2IP UIABS UIADD3 UIMAD UIMNMX UISETP ULDC ULEA ULEPC ULOP "
    "ULOP3 ULOP32I UMOV UP2UR UPLOP3 UPOPC UPRMT UPSETP UR2UP USEL USGXT USHF USHL USHR UVIADD UVIMNMX UVIRTCOUNT",
}
_UNITS = {opcode: unit for unit, opcodes in _OPCODES.items() for opcode in opcodes.split()}
STORES = {"STG", "ST", "STL", "RED", "REDG", "SUST", "SURED"}
CONVERSIONS = {"F2F", "F2I", "I2F", "FRND"}
_NO_RESULT = (Unit.BARRIER, Unit.FENCE, Unit.CONTROL)
_MEMORY = (Unit.GLOBAL, Unit.LOCAL, Unit.SHARED)
_PREDICATE_THEN_RESULT = {"SHFL", "ATOM", "ATOMG", "LOP3", "ULOP3", "MATCH", "LDG", "ELECT"}
_REGISTER = re.compile(r"\b(U?[RP])(\d{1,3})(\.64)?")
_PREDICATE = re.compile(r"U?P(\d|T)")


class Operation(NamedTuple):
    opcode: str
    modifiers: tuple[str, ...]
    unit: Unit
    guard: str  # Such as "!P0". Empty if it always runs.
    operands: tuple[str, ...]
    writes: frozenset[str]
    reads: frozenset[str]


class Control(NamedTuple):
    """The scoreboards, 0 to 5, by which the hardware makes an instruction wait for slower ones."""

    on_result: int | None  # Held until this instruction's result is written.
    on_operands: int | None  # Held until it has read its operands.
    awaits: tuple[int, ...]

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(bits: int) -> "Control":
        result, operands = bits >> 5 & 7, bits >> 8 & 7
        awaits = tuple(board for board in range(6) if bits >> 11 + board & 1)
        return Control(result if result < 6 else None, operands if operands < 6 else None, awaits)


@dataclass(slots=True)
class Instruction:
    address: int
    text: str
    operation: Operation
    stalls: dict[str, int] = field(default_factory=dict)
    executed: int = 1  # By how many warps. 1 if that was not counted.
    enabled: bool = True  # Whether its guard was ever true.
    transfers: int = 0  # Sectors of global memory, or wavefronts of shared memory.
    excess: int = 0  # Those that the best pattern of addresses would not need.
    in_shared: bool = False  # Those two count wavefronts.
    control: Control | None = None
    calls: tuple[Place, ...] = ()  # The inlined calls that lead to it, and last its own line.

    @property
    def work(self) -> int:
        """How much it has asked of its unit."""
        return max(self.transfers, self.executed) if self.enabled else 0


def _registers(text: str, width: int = 1) -> set[str]:
    return {
        f"{bank}{int(first) + n}"
        for bank, first, pair in _REGISTER.findall(text)
        for n in range(1 if "P" in bank else 2 if pair else 1 if "[" in text else width)
    }


def _widths(opcode: str, modifiers: list[str], unit: Unit) -> tuple[int, ...]:
    """Return how many registers the result and each source take. The last figure holds for all that follow."""
    if opcode in CONVERSIONS:
        types = [name for name in modifiers if re.fullmatch(r"B?[FSU]\d+", name)]
        if opcode in ("F2F", "FRND"):
            return tuple(2 if name == "F64" else 1 for name in types) or (1,)
        real, whole = 1 + ("F64" in types), 1 + bool({"S64", "U64"} & set(types))
        return (real, whole) if opcode == "I2F" else (whole, real)
    if opcode in ("HMMA", "IMMA"):
        total = 4 if "F32" in modifiers or opcode == "IMMA" else 2
        return (total, 4, 2, total) if {"16816", "16832"} & set(modifiers) else (total, 2, 1, total)
    if opcode in ("LDSM", "STSM"):
        return (int(modifiers[-1]) if modifiers[-1:] in (["2"], ["4"]) else 1,)
    if "WIDE" in modifiers:
        return 2, 1, 1, 2
    pair = unit is Unit.DOUBLE or "64" in modifiers or (unit in _MEMORY and "F64" in modifiers)
    return (4 if "128" in modifiers else 2 if pair or (opcode == "CS2R" and not modifiers) else 1,)


def _result_count(opcode: str, unit: Unit, operands: list[str]) -> int:
    if unit in _NO_RESULT or unit is Unit.UNKNOWN or not operands or "[" in operands[0]:
        return 0
    if unit is Unit.TEXTURE and opcode[0] == "T":
        return 2
    if _PREDICATE.fullmatch(operands[0]):
        is_pair = len(operands) > 2 and _PREDICATE.fullmatch(operands[1])
        return 2 if is_pair or opcode in _PREDICATE_THEN_RESULT else 1
    count = 1
    while count < min(3, len(operands) - 1) and _PREDICATE.fullmatch(operands[count]):  # Carries.
        count += 1
    return count


@functools.lru_cache(maxsize=2**14)
def parse(text: str) -> Operation:
    """An unknown instruction is taken to read every register that it names."""
    guard, _, body = text[1:].partition(" ") if text.startswith("@") else ("", "", text)
    mnemonic, _, rest = body.partition(" ")
    opcode, *modifiers = mnemonic.split(".")
    operands = [operand.strip() for operand in rest.split(",")] if rest else []
    unit = Unit.DOUBLE if opcode in CONVERSIONS and "F64" in modifiers else _UNITS.get(opcode, Unit.UNKNOWN)
    widths, count = _widths(opcode, modifiers, unit), _result_count(opcode, unit, operands)
    writes, reads = _registers(" ".join(operands[:count]), widths[0]), _registers(guard)
    for position, operand in enumerate(operands[count:], 1):
        reads |= _registers(operand, widths[min(position, len(widths) - 1)])
    guard = "" if guard in ("PT", "UPT") else guard
    return Operation(opcode, tuple(modifiers), unit, guard, tuple(operands), frozenset(writes), frozenset(reads))
